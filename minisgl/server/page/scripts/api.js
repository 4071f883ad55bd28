// Calls the server. Paths are relative, so that the page works under a proxy's prefix.

const STATUS_TIMEOUT_MS = 10_000;

/** The server's refusal, with its `status`. */
export class ServerError extends Error {
  constructor(status, { message = `The server answered ${status}.` } = {}) {
    super(message);
    this.status = status;
  }
}

/** No answer from the server, or only part of one. */
export class Outage extends Error {}

/** Sends "unauthorised" when the server wants a key, or another one. */
export class Api extends EventTarget {
  key = ""; // never stored, so a reload asks again

  /** Reads a gauge of /metrics by name. */
  async gauges() {
    const text = await (await this.#call("metrics", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) })).text();
    return (name) => Number(text.match(new RegExp(`^minisgl_${name} (.+)`, "m"))?.[1]);
  }

  async model() {
    const response = await this.#call("v1/models", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
    return (await response.json()).data[0];
  }

  /** Yields each event of a chat completion, with the time at which it arrived. */
  async *chat(body, signal) {
    const response = await this.#call("v1/chat/completions", { method: "POST", body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new Outage("The connection closed before the reply ended.");
      const now = performance.now(), lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((line) => line.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new ServerError(response.status, event.error);
        yield [event, now];
      }
    }
  }

  async #call(path, options) {
    const key = this.key;
    // A header takes bytes, and the server compares UTF-8.
    const bearer = key && { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
    const headers = { "Content-Type": "application/json", ...bearer };
    const response = await fetch(path, { ...options, headers }).catch(() => null);
    if (response?.ok) return response;
    if (response?.status === 401 && key === this.key) this.dispatchEvent(new Event("unauthorised"));
    const error = (await response?.json().catch(() => null))?.error; // a proxy's error isn't JSON
    if (!response || (!error && response.status >= 502)) throw new Outage("The server can't be reached.");
    throw new ServerError(response.status, error);
  }
}

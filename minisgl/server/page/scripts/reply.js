// Streams a reply into its turn, and words its figures and its failures.

/** The request's body for the reply to a thread's last turn. */
export async function requestBody(thread, { system, thinking, numbers }, images) {
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of thread) {
    messages.push({ role: "user", content: await content(turn, images) }, { role: "assistant", content: turn.answer });
  }
  messages.pop();
  const body = { messages, stream: true, stream_options: { include_usage: true } };
  if (thinking) body.chat_template_kwargs = { enable_thinking: thinking === "on" };
  // Numbers go in as their digits, since a JavaScript number would round a seed above 2^53.
  const fields = Object.entries(numbers).map(([name, digits]) => `,"${name}":${digits}`);
  return `${JSON.stringify(body).slice(0, -1)}${fields.join("")}}`;
}

async function content({ prompt, images: ids }, images) {
  if (!ids.length) return prompt;
  const urls = await Promise.all(ids.map((id) => images.url(id)));
  if (!urls.every(Boolean)) throw new Error("An image of this chat is missing from this browser. Remove it from its message.");
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return prompt.trim() ? [...parts, { type: "text", text: prompt }] : parts;
}

/** Fills `turn` from `events`, calling `grew` after each. Returns the error that ended it, unless `signal` did. */
export async function receive(turn, events, signal, grew) {
  const timing = { sent: performance.now() };
  let ending = "", failure = null;
  try {
    for await (const [{ choices, usage, model }, now] of events) {
      const { delta, finish_reason } = choices[0] ?? {};
      const reasoning = delta?.reasoning_content ?? "", answer = delta?.content ?? "";
      if (reasoning || answer) timing.first ??= now;
      if (finish_reason === "length") ending = "cut off at the token limit";
      Object.assign(timing, { last: now, usage });
      turn.reasoning += reasoning;
      turn.answer += answer;
      turn.model = model ?? turn.model;
      grew();
    }
  } catch (error) {
    [ending, failure] = signal.aborted ? ["stopped", null] : ["failed", error];
  }
  Object.assign(turn, { stats: figures(timing), ending });
  return failure;
}

function figures({ sent, first, last, usage }) {
  const parts = first ? [`first token ${Math.round(first - sent)} ms`] : [];
  if (usage) {
    const tokens = usage.completion_tokens, cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
    if (tokens > 1 && last > first) parts.push(`${((tokens - 1) * 1000 / (last - first)).toFixed(1)} tokens/s`);
    parts.push(`${tokens} token${tokens === 1 ? "" : "s"}`, `${cached} of ${usage.prompt_tokens} prompt tokens cached`);
  }
  return parts.join(" · ");
}

/** The failure in a person's words, where the server's are meant for a program's author. */
export function explain(error, thread) {
  const hasHistory = thread.length > 1, hasImages = thread.some((turn) => turn.images.length);
  if (hasImages && error.status === 413) return `This chat's images are too large to send together: ${error.message}`;
  const limit = error.message.match(/maximum context length is (\d+) tokens/)?.[1];
  if (limit || error.status === 413) {
    const model = limit ? `the model, which reads up to ${Number(limit).toLocaleString()} tokens` : "the model";
    const advice = hasHistory
      ? `This chat has grown too long for ${model}. Shorten your message, or start a new chat.`
      : `This message is too long for ${model}. Shorten it, and send it again.`;
    return hasImages ? `${advice} Images count towards its length.` : advice;
  }
  if (error.status === 401) return "Not sent: this server needs its API key.";
  if (error.status === 429) return "The server is busy. Try again in a moment.";
  return error.message;
}

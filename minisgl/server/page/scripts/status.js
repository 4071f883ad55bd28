// Shows the server's state (its model, its load, a request's error), and asks for its API key.

import { Outage } from "./api.js";
import { $ } from "./dom.js";

const POLL_MS = 2000;

export class Status {
  imageLimits = null; // {count, bytes}, if the model reads images
  #api;
  #wasDown = false;

  constructor(api) {
    this.#api = api;
    api.addEventListener("unauthorised", () => this.#askForKey());
    $("#unlock").onclick = () => this.#askForKey();
    $("#key-cancel").onclick = () => $("#key-dialog").close();
    $("#key-form").onsubmit = (event) => {
      event.preventDefault();
      api.key = $("#key").value.trim();
      event.target.reset();
      $("#key-dialog").close();
      $("#unlock").hidden = true;
      this.showError("");
      this.#refresh();
    };
    this.#poll();
  }

  /** The message stays until the next request, or until the server comes back from an outage. */
  showError(message, cause) {
    Object.assign($("#error"), { textContent: message, hidden: !message });
    this.#wasDown = cause instanceof Outage;
  }

  #askForKey() {
    $("#key-reason").textContent = this.#api.key ? "The server refused that key." : "This server needs its API key.";
    $("#load").textContent = "Waiting for the API key";
    $("#unlock").hidden = false;
    if (!$("#key-dialog").open) $("#key-dialog").showModal();
  }

  async #poll() {
    if (!document.hidden && $("#unlock").hidden) await this.#refresh();
    setTimeout(() => this.#poll(), POLL_MS);
  }

  async #refresh() {
    const wasDown = this.#wasDown; // an answer that was already on its way says nothing of a newer outage
    try {
      const gauge = await this.#api.gauges();
      if (gauge("recovering")) return this.#showDown("The workers are restarting…");
      if (!gauge("kv_tokens")) return this.#showDown("The model is loading…");
      const model = await this.#api.model();
      $("#model").textContent = $("#model").title = model.id;
      this.imageLimits = model.image_limits;
      document.body.classList.toggle("reads-images", Boolean(this.imageLimits));
      $("#load").textContent = `${gauge("requests_running")} running · ${gauge("requests_waiting")} waiting · `
        + `KV ${gauge("kv_tokens_in_use").toLocaleString()} of ${gauge("kv_tokens").toLocaleString()} tokens`;
      if (wasDown && this.#wasDown) this.showError("");
    } catch {
      if ($("#unlock").hidden) this.#showDown("The server can't be reached");
    }
  }

  #showDown(state) {
    $("#load").textContent = state;
    this.#wasDown = true;
  }
}

// The conversation on show: which turns it has, and the replies that are streaming.
// The address names one of its turns after "#", so a reload, Back and a second tab all find it.

import { $ } from "./dom.js";
import { explain, receive, requestBody } from "./reply.js";
import { Follower } from "./scroll.js";
import { TurnView } from "./turn.js";

const SAVE_MS = 1000;
const IDLE_PER_DRAW = 4; // a long reply is drawn less often, so that drawing takes a fifth of the time at most

/** Sends "draw" after each change but a reply's growth. */
export class Conversation extends EventTarget {
  thread = [];
  #views = new Map(); // by turn
  #streams = new Map(); // by turn: {controller, thread}. One goes on while another chat is on show.
  #follower = new Follower();
  #drawPending = false;
  #nextDraw = 0;
  #api; #chats; #settings; #status;

  constructor({ api, chats, settings, status }) {
    super();
    [this.#api, this.#chats, this.#settings, this.#status] = [api, chats, settings, status];
    chats.addEventListener("change", () => this.draw());
    addEventListener("hashchange", () => this.#opened());
    addEventListener("pagehide", () => this.#saveStreams());
    setInterval(() => this.#saveStreams(), SAVE_MS);
  }

  get busy() {
    return this.thread.some((turn) => this.#streams.has(turn));
  }

  startNew() {
    if (location.hash) history.pushState(null, "", location.pathname + location.search);
    this.#opened();
  }

  /** Shows the thread that runs through a turn. */
  show(turn) {
    history.replaceState(null, "", turn ? `#${turn.id}` : location.pathname + location.search);
    this.draw();
  }

  /** Sends a {prompt, images}, unless a setting is wrong or a reply is streaming. Calls `takeBack` if it gets no reply. */
  send(message, takeBack) {
    const last = this.thread.at(-1);
    return !this.busy && this.#ask({ ...message, chat: last?.chat, parent: last?.id }, takeBack);
  }

  stop(turns = this.thread) {
    for (const turn of turns) this.#streams.get(turn)?.controller.abort();
  }

  remove(turns) {
    this.stop(turns);
    for (const turn of turns) this.#streams.delete(turn);
    this.#chats.remove(turns);
  }

  draw() {
    this.thread = this.#chats.thread(location.hash.slice(1));
    for (const [turn, view] of this.#views) {
      if (this.thread.includes(turn)) continue;
      view.element.remove();
      this.#views.delete(turn);
    }
    for (const [index, turn] of this.thread.entries()) {
      if (!this.#views.has(turn)) {
        this.#views.set(turn, this.#viewOf(turn));
        $("#log").insertBefore(this.#views.get(turn).element, $("#log").children[index] ?? null);
      }
      this.#views.get(turn).draw(this.#streams.has(turn), this.#chats.versions(turn));
    }
    this.dispatchEvent(new Event("draw"));
  }

  #opened() {
    this.#status.showError("");
    this.draw();
    this.#follower.follow();
  }

  #viewOf(turn) {
    return new TurnView(turn, { chats: this.#chats, status: this.#status }, {
      opened: () => this.#follower.stay(),
      resend: (message) => {
        const edited = message.prompt !== turn.prompt || String(message.images) !== String(turn.images);
        const takeBack = () => edited && this.#views.get(turn)?.edit(message);
        const replaced = this.thread;
        if (this.#ask({ ...message, chat: turn.chat, parent: turn.parent }, takeBack)) this.stop(replaced);
      },
      step: (by) => {
        const versions = this.#chats.versions(turn), version = versions[versions.indexOf(turn) + by];
        this.#follower.stay();
        this.show(version);
        this.#views.get(version).focusArrow(by);
      },
    });
  }

  #ask(fields, takeBack) {
    const settings = this.#settings.read();
    if (settings) this.#stream(fields, settings, takeBack);
    return Boolean(settings);
  }

  async #stream(fields, settings, takeBack) {
    const shownBefore = this.thread.at(-1), controller = new AbortController();
    const turn = this.#chats.add({ ...fields, ending: "unfinished" }), thread = this.#chats.thread(turn.id);
    this.#streams.set(turn, { controller, thread });
    this.#status.showError("");
    this.show(turn);
    this.#follower.follow();

    const events = this.#request(thread, settings, controller.signal);
    const error = await receive(turn, events, controller.signal, () => this.#drawRepliesSoon());
    if (!this.#streams.delete(turn)) return; // its chat was deleted

    const shown = this.thread.at(-1) === turn;
    if (error && shown) this.#status.showError(explain(error, thread), error);
    if (shown && !turn.stats) {
      this.show(shownBefore);
      this.#chats.remove([turn]);
      takeBack();
    } else {
      this.#chats.save(thread);
      this.draw();
    }
  }

  async *#request(thread, settings, signal) {
    yield* this.#api.chat(await requestBody(thread, settings, this.#chats.images), signal);
  }

  #drawRepliesSoon() {
    if (this.#drawPending) return;
    this.#drawPending = true;
    const draw = () => {
      const start = performance.now();
      for (const turn of this.#streams.keys()) this.#views.get(turn)?.drawReply();
      this.#nextDraw = start + (performance.now() - start) * (1 + IDLE_PER_DRAW);
      this.#drawPending = false;
    };
    setTimeout(() => requestAnimationFrame(draw), this.#nextDraw - performance.now());
  }

  #saveStreams() {
    for (const { thread } of this.#streams.values()) this.#chats.save(thread);
  }
}

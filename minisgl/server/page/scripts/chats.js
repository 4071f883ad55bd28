// Past chats. A chat is a tree of turns, each a message and its reply: Retry and Edit add a sibling.
// A turn has a key of its own, and only the tab that made it changes it, so two tabs can't overwrite each other.

import { Images, imageIds } from "./images.js";
import { VERSION, browserStore, newId } from "./storage.js";

const KEY = "turn.";
const TEXTS = ["id", "chat", "prompt", "reasoning", "answer", "model", "stats", "ending"];
const UNSENT_IMAGE_MS = 7 * 24 * 3600 * 1000;

/** Sends "change" when a turn comes or goes, another tab changes one, or saving starts or stops failing. */
export class Chats extends EventTarget {
  images = new Images();
  #turns = new Map();
  #unsaved = new Set();

  constructor() {
    super();
    for (const name of browserStore.names()) this.#load(name);
    browserStore.watch((name) => {
      this.#load(name);
      this.#saveRest();
      this.#changed();
    });
    this.images.addEventListener("change", () => this.#changed());
  }

  get hasUnsaved() {
    return this.#unsaved.size > 0 || this.images.hasUnsaved;
  }

  /** Adds a turn after `parent`, or with none at the start of `chat`, or with neither in a new chat. */
  add({ parent, chat, images = [], ...texts }) {
    const id = newId();
    const blank = Object.fromEntries(TEXTS.map((name) => [name, ""]));
    const turn = { ...blank, ...texts, images, id, chat: chat ?? id, parent: parent ?? null, time: Date.now() };
    this.save([turn]);
    return turn;
  }

  /** Saves a thread's last turn, and any before it that another tab has deleted meanwhile. */
  save(thread) {
    const state = () => `${this.#turns.size} ${this.hasUnsaved}`, before = state();
    for (const turn of thread.filter((turn) => turn === thread.at(-1) || !this.#turns.has(turn.id))) {
      if (!this.#turns.has(turn.id)) this.images.save(turn.images);
      this.#turns.set(turn.id, turn);
      this.#unsaved.add(turn);
    }
    this.#saveRest();
    if (state() !== before) this.#changed();
  }

  remove(turns) {
    for (const turn of turns) {
      this.#turns.delete(turn.id);
      this.#unsaved.delete(turn);
      browserStore.remove(KEY + turn.id);
    }
    this.releaseImages(turns.flatMap((turn) => turn.images));
    this.#saveRest();
    this.#changed();
  }

  /** Deletes those of the images that no turn has. */
  releaseImages(ids) {
    const used = this.#imageIds();
    this.images.remove(ids.filter((id) => !used.has(id)));
  }

  /** Deletes the images of messages that closed tabs never sent. Only its age tells them from an open tab's. */
  async releaseOldImages(draft) {
    const old = await this.images.addedBefore(Date.now() - UNSENT_IMAGE_MS);
    if (!browserStore.hasNewerData()) this.releaseImages(old.filter((id) => !draft.includes(id)));
  }

  /** The conversation that runs through a turn, and on through the newest turns after it. */
  thread(id) {
    const thread = new Set(); // a Set, so that damaged data can't make a loop
    for (let turn = this.#turns.get(id); turn && !thread.has(turn); turn = this.#turns.get(turn.parent)) thread.add(turn);
    const turns = [...thread].reverse();
    const newest = new Map(this.#oldestFirst().map((turn) => [turn.parent, turn]));
    for (let turn = newest.get(id); turn && !thread.has(turn); turn = newest.get(turn.id)) turns.push(turn);
    return thread.size ? turns : [];
  }

  /** The turn and its siblings, oldest first. */
  versions({ chat, parent }) {
    return this.#oldestFirst((turn) => turn.chat === chat && turn.parent === parent);
  }

  /** Each chat's turns, oldest first. The chat that was last added to comes first. */
  list() {
    return [...Map.groupBy(this.#oldestFirst(), (turn) => turn.chat).values()].sort((a, b) => b.at(-1).time - a.at(-1).time);
  }

  /** Every turn and image, as JSON. It is joined from parts, as the images may not fit in one string. */
  async toBlob() {
    const turns = JSON.stringify(this.list().flat(), null, 1);
    const images = await Promise.all([...this.#imageIds()].map(async (id, index) => (
      `${index ? "," : ""}\n${JSON.stringify(id)}: ${JSON.stringify(await this.images.url(id) ?? null)}`
    )));
    return new Blob([`{"version": ${VERSION}, "turns": ${turns}, "images": {`, ...images, "}}"], { type: "application/json" });
  }

  #imageIds() {
    return new Set([...this.#turns.values()].flatMap((turn) => turn.images));
  }

  #oldestFirst(wanted = () => true) {
    return [...this.#turns.values()].filter(wanted).sort((a, b) => a.time - b.time);
  }

  #load(name) {
    if (!name.startsWith(KEY)) return;
    const id = name.slice(KEY.length), turn = browserStore.read(name);
    if (TEXTS.every((field) => typeof turn?.[field] === "string")) {
      this.#turns.set(id, Object.assign(this.#turns.get(id) ?? {}, turn, { images: imageIds(turn.images) }));
    } else {
      this.#turns.delete(id);
    }
  }

  #saveRest() {
    for (const turn of this.#unsaved) if (browserStore.write(KEY + turn.id, turn)) this.#unsaved.delete(turn);
  }

  #changed() {
    this.dispatchEvent(new Event("change"));
  }
}

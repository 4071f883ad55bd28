// Keeps images, as data URLs, in IndexedDB. One photo would fill localStorage, where turns name them by id.

import { newId, openDatabase } from "./storage.js";

const STORE = "images";

/** The ids in a stored list, which may be absent or damaged. */
export const imageIds = (stored) => (Array.isArray(stored) ? stored.filter((id) => typeof id === "string") : []);

/** Sends "change" when saving starts or stops failing. */
export class Images extends EventTarget {
  #database = openDatabase(STORE).catch(() => null);
  #urls = new Map(); // promises by id. They outlast a deletion, which a reply or a refusal under way may undo.
  #unsaved = new Set();

  get hasUnsaved() {
    return this.#unsaved.size > 0;
  }

  /** Takes the promise of a data URL, so that a message can be sent while its files are being read. */
  add(url) {
    const id = `${Date.now()}-${newId()}`;
    this.#urls.set(id, url.catch(() => undefined));
    return id;
  }

  /** The data URL, or undefined if it is missing. */
  async url(id) {
    const url = await this.#urls.get(id) ?? await this.#transact("readonly", (store) => store.get(id)).catch(() => undefined);
    if (url) this.#urls.set(id, url);
    return url;
  }

  /** The ids of the stored images that were added before `time`. */
  addedBefore(time) {
    return this.#transact("readonly", (store) => store.getAllKeys(IDBKeyRange.upperBound(String(time)))).catch(() => []);
  }

  /** Stores those that aren't stored. */
  save(ids) {
    return Promise.all(ids.map((id) => this.#write(id, (store, url) => {
      store.count(id).onsuccess = ({ target }) => url && !target.result && store.put(url, id);
    }).then(() => this.#mark(id, false), () => this.#mark(id, true))));
  }

  async remove(ids) {
    await Promise.all(ids.map((id) => this.#write(id, (store) => store.delete(id)).catch(() => {}).then(() => this.#mark(id, false))));
    if (ids.length) await this.save([...this.#unsaved]); // there may be room now
  }

  /** Waits for the file to be read, whatever the change, so that an image's changes keep their order. */
  async #write(id, change) {
    const url = await this.#urls.get(id);
    return this.#transact("readwrite", (store) => change(store, url));
  }

  /** The result of the request that `act` makes. A full disk fails the transaction, and not the request. */
  async #transact(mode, act) {
    const transaction = (await this.#database).transaction(STORE, mode), request = act(transaction.objectStore(STORE));
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    return request?.result;
  }

  #mark(id, failed) {
    const before = this.hasUnsaved;
    this.#unsaved[failed ? "add" : "delete"](id);
    if (this.hasUnsaved !== before) this.dispatchEvent(new Event("change"));
  }
}

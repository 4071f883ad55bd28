// Reads and writes JSON in the browser's storage. Each key starts with the format's version, so that a page never
// misreads or overwrites what another version wrote.

export const VERSION = 1;
const PREFIX = `minisgl.v${VERSION}.`;

class Store {
  #area;

  /** `area` names the storage, since merely touching one that is turned off throws. */
  constructor(area) {
    this.#area = area;
  }

  /** Null if it is missing or damaged. */
  read(name) {
    return attempt(() => JSON.parse(window[this.#area].getItem(PREFIX + name)), null);
  }

  /** False if the storage is full or turned off. */
  write(name, value) {
    return attempt(() => window[this.#area].setItem(PREFIX + name, JSON.stringify(value)) ?? true, false);
  }

  remove(name) {
    attempt(() => window[this.#area].removeItem(PREFIX + name));
  }

  names() {
    return this.#keys().filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
  }

  hasNewerData() {
    return this.#keys().some((key) => Number(key.match(/^minisgl\.v(\d+)\./)?.[1]) > VERSION);
  }

  /** Calls back with each name that another tab writes or removes. */
  watch(changed) {
    addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && changed(key.slice(PREFIX.length)));
  }

  #keys() {
    return attempt(() => Object.keys(window[this.#area]), []);
  }
}

export const browserStore = new Store("localStorage");
export const tabStore = new Store("sessionStorage");

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36); // randomUUID needs HTTPS

/** Opens an IndexedDB database with one store, of the same name. */
export function openDatabase(name) {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(PREFIX + name);
    request.onupgradeneeded = () => request.result.createObjectStore(name);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Takes the {turns, draft, settings} that the page kept in a tab before its format had a version, if any. */
export function takeUnversioned() {
  const state = attempt(() => JSON.parse(sessionStorage.getItem("minisgl")), null);
  if (state) sessionStorage.removeItem("minisgl");
  return state;
}

function attempt(action, otherwise) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

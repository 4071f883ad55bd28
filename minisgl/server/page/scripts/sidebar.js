// The list of past chats: open, search, delete and download.

import { $, fromTemplate, patch } from "./dom.js";
import { browserStore } from "./storage.js";

const TITLE_LENGTH = 80;
const hasColumn = matchMedia("(width >= 64rem)"); // as in style.css

const titleOf = (turns) => turns[0].prompt.trim().slice(0, TITLE_LENGTH).replace(/\s+/g, " ") || "Image";

export class Sidebar {
  #chats;
  #current;

  /** Calls `remove(turns)` for a chat that the user deletes. */
  constructor(chats, remove) {
    this.#chats = chats;
    $("#search").oninput = () => this.draw(this.#current);
    $("#download").onclick = () => download(chats);
    $("#toggle-chats").onclick = () => this.#show($("#chats").hidden);
    $("#chat-list").onclick = ({ target }) => {
      const turns = chats.list().find(([{ chat }]) => chat === target.closest("li")?.dataset.chat);
      if (turns && target.matches("button") && confirm(`Delete “${titleOf(turns)}”? This can't be undone.`)) remove(turns);
    };
    addEventListener("click", ({ target }) => {
      if (!hasColumn.matches && target.closest("#chat-list a, #new-chat, #toggle-settings, main")) this.#show(false);
    });
    hasColumn.onchange = () => this.#show(hasColumn.matches);
    this.#show(hasColumn.matches);
  }

  /** `current` is the id of the chat on show. */
  draw(current) {
    this.#current = current;
    if ($("#chats").hidden) return;
    const query = $("#search").value.trim().toLowerCase();
    const matches = ({ prompt, answer }) => !query || `${prompt}\n${answer}`.toLowerCase().includes(query);
    const rows = this.#chats.list().filter((turns) => turns.some(matches)).map((turns) => {
      const row = fromTemplate("#chat"), title = titleOf(turns), turn = turns.findLast(matches);
      row.dataset.chat = turn.chat;
      Object.assign($("a", row), {
        textContent: title,
        title: `${title}\n${new Date(turn.time).toLocaleString()}`,
        href: `#${turn.id}`,
        ariaCurrent: turn.chat === current,
      });
      $("button", row).ariaLabel = `Delete ${title}`;
      return row;
    });
    patch($("#chat-list"), [...$("#chat-list").children], rows);
    Object.assign($("#no-chats"), { hidden: rows.length > 0, textContent: query ? "No chat has that." : "No chats yet." });
    $("#newer").hidden = !browserStore.hasNewerData();
  }

  #show(open) {
    $("#chats").hidden = !open;
    $("#toggle-chats").ariaExpanded = open;
    this.draw(this.#current);
  }
}

async function download(chats) {
  const href = URL.createObjectURL(await chats.toBlob());
  Object.assign(document.createElement("a"), { href, download: "minisgl-chats.json" }).click();
  URL.revokeObjectURL(href);
}

// Draws one turn: the message, its editor, the reply and their buttons.

import { Attachments, thumbnails } from "./attachments.js";
import { copy } from "./clipboard.js";
import { $, fromTemplate } from "./dom.js";
import { submitOnEnter } from "./input.js";
import { MarkdownView } from "./markdown.js";

export class TurnView {
  element = fromTemplate("#turn");
  #turn;
  #attachments;
  #reasoning = new MarkdownView(this.#part(".reasoning"));
  #answer = new MarkdownView(this.#part(".answer"));

  /** Its buttons call `resend({prompt, images})`, `step(by)` to go to another version, and `opened()` when it unfolds. */
  constructor(turn, { chats, status }, { resend, step, opened }) {
    this.#turn = turn;
    this.#attachments = new Attachments(this.#part(".editor"), { chats, status });
    const box = this.#part(".editor textarea"), message = { prompt: turn.prompt, images: turn.images };
    this.#part(".prompt").textContent = turn.prompt;
    this.#part(".question .images").append(...thumbnails(turn.images, chats.images));
    this.#part(".copy-prompt").onclick = ({ target }) => copy(turn.prompt, target);
    this.#part(".copy-answer").onclick = ({ target }) => copy(turn.answer, target);
    this.#part(".retry").onclick = () => resend(message);
    this.#part(".previous").onclick = () => step(-1);
    this.#part(".next").onclick = () => step(1);
    this.#part("details").ontoggle = () => this.drawReply();
    this.#part("summary").onclick = () => this.element.ariaBusy === "true" || opened();
    this.#part(".edit").onclick = () => {
      opened();
      this.edit(message);
    };
    this.#part(".cancel").onclick = () => this.#showEditor(false);
    this.#part(".editor").onsubmit = (event) => {
      event.preventDefault();
      const images = this.#attachments.ids;
      if (box.value.trim() || images.length) resend({ prompt: box.value, images });
    };
    box.onkeydown = ({ key, isComposing }) => key === "Escape" && !isComposing && this.#showEditor(false);
    submitOnEnter(box);
  }

  /** `busy`: its reply is streaming in this tab. `versions`: it and its siblings. */
  draw(busy, versions) {
    const { stats, ending, model } = this.#turn, position = versions.indexOf(this.#turn) + 1;
    this.element.ariaBusy = busy;
    this.element.classList.toggle("failed", ending === "failed");
    const line = busy ? "" : [stats, ending].filter(Boolean).join(" · ");
    Object.assign(this.#part(".stats"), { textContent: line, title: model });
    this.#part(".edit").disabled = busy;
    this.#part(".versions").hidden = versions.length < 2;
    this.#part(".position").textContent = `${position} / ${versions.length}`;
    this.#part(".previous").disabled = position === 1;
    this.#part(".next").disabled = position === versions.length;
    this.drawReply();
  }

  drawReply() {
    const details = this.#part("details");
    details.hidden = !this.#turn.reasoning;
    if (details.open) this.#reasoning.show(this.#turn.reasoning);
    this.#answer.show(this.#turn.answer);
  }

  edit({ prompt, images }) {
    this.#part(".editor textarea").value = prompt;
    this.#attachments.set(images);
    this.#showEditor(true);
  }

  /** Focuses the arrow that steps that way, or the other one at the end of the row. */
  focusArrow(by) {
    const arrows = [this.#part(".next"), this.#part(".previous")];
    (by > 0 ? arrows : arrows.reverse()).find((arrow) => !arrow.disabled)?.focus();
  }

  #showEditor(open) {
    if (!open) this.#attachments.set([]);
    this.#part(".editor").hidden = !open;
    this.#part(".question").hidden = open;
    this.#part(open ? ".editor textarea" : ".edit").focus();
  }

  #part(selector) {
    return $(selector, this.element);
  }
}

// Puts the page together, and runs the message box.

import { Api } from "./api.js";
import { Attachments } from "./attachments.js";
import { Chats } from "./chats.js";
import { Conversation } from "./conversation.js";
import { $ } from "./dom.js";
import { imageIds } from "./images.js";
import { ignoreSecondClicks, submitOnEnter } from "./input.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Status } from "./status.js";
import { tabStore, takeUnversioned } from "./storage.js";

const api = new Api(), chats = new Chats(), settings = new Settings(), status = new Status(api);
const conversation = new Conversation({ api, chats, settings, status });
const sidebar = new Sidebar(chats, (turns) => conversation.remove(turns));
const draft = $("#draft"), attachments = new Attachments($("#composer"), { chats, status }, document);

conversation.addEventListener("draw", () => {
  $("#send").hidden = conversation.busy;
  $("#stop").hidden = !conversation.busy;
  $("#unsaved").hidden = !chats.hasUnsaved;
  sidebar.draw(conversation.thread[0]?.chat);
});

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  draft.focus();
  const prompt = draft.value, images = attachments.ids;
  // A message that gets no reply returns to the box, ahead of anything typed since.
  const takeBack = () => {
    draft.value = [prompt, draft.value].filter(Boolean).join("\n\n");
    attachments.set([...images, ...attachments.ids]);
  };
  if ((prompt.trim() || images.length) && conversation.send({ prompt, images }, takeBack)) {
    draft.value = "";
    attachments.set([]);
  }
};
$("#stop").onclick = () => {
  conversation.stop();
  draft.focus();
};
$("#new-chat").onclick = () => {
  conversation.startNew();
  draft.focus();
};
submitOnEnter(draft);
ignoreSecondClicks();
// A phone may drop a hidden tab without a "pagehide".
for (const type of ["pagehide", "visibilitychange"]) addEventListener(type, () => tabStore.write("draft", draft.value));
attachments.addEventListener("change", () => tabStore.write("images", attachments.ids));
addEventListener("beforeunload", (event) => chats.hasUnsaved && event.preventDefault());

draft.value = tabStore.read("draft") ?? "";
attachments.set(imageIds(tabStore.read("images")));
chats.releaseOldImages(attachments.ids);
conversation.draw();

const old = takeUnversioned();
if (old) {
  draft.value = old.draft;
  for (const [name, value] of old.settings) if (value) settings.set(name, value);
  conversation.show(old.turns.reduce((last, turn) => chats.add({ ...turn, chat: last?.chat, parent: last?.id }), null));
}

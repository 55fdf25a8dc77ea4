// The page. It shows one chat, and draws it again whenever a chat changes.

import { Chat, chats, loadChats, newestFirst } from "./chats.js";
import { Composer } from "./composer.js";
import { attach, cancelEdit, edit, regenerate, send, takesImages } from "./conversation.js";
import { sentence } from "./dom.js";
import { showList } from "./list.js";
import { migrate } from "./migration.js";
import { isGone, refreshModels } from "./models.js";
import { showPicker, watchPicker } from "./picker.js";
import * as settings from "./settings.js";
import { showTurns } from "./turns.js";
import { withVersion } from "./versions.js";

const $ = (id) => document.getElementById(id);

let drawn = {}; // what is on the page, of the things that are not drawn every time
let frame = null;
let isUnsaved = false;
addEventListener("unsaved", () => (isUnsaved = true));
let chat = await firstChat();

const composer = new Composer({
  onChange: (change) => chat.save({ draft: { ...chat.draft, ...change } }),
  onSend: () => ask(send),
  onEditLast: () => chat.turns.length && actions.onEdit(chat.turns.length - 2),
  onFiles(files) {
    if (takesImages(chat)) attach(chat, files);
    else chat.show({ problem: { message: "this model reads only text" } });
    composer.focus();
  },
});

const actions = {
  onRegenerate: (side) => ask((asking) => regenerate(asking, side)),
  onEdit(index) {
    if (chat.running) return;
    edit(chat, index);
    composer.focus();
  },
  onVersion(index, number) {
    if (chat.running || chat.editing) return;
    const label = document.activeElement.ariaLabel;
    chat.save({ turns: withVersion(chat.turns, index, number) });
    const steps = [...$("turns").children[index].querySelectorAll(".versions :enabled")];
    (steps.find((step) => step.ariaLabel === label) ?? steps[0]).focus();
  },
};

/** A tab keeps its chat. A new tab takes up the last one, unless another tab is open. */
async function firstChat() {
  const migrated = await migrate();
  await loadChats();
  const hasCompany = (await navigator.locks?.query())?.held.length > 0;
  navigator.locks?.request("tab", { mode: "shared" }, () => new Promise(() => {}));
  const own = sessionStorage.getItem("chat");
  const last = JSON.parse(own ?? localStorage.getItem("chat")) ?? newestFirst()[0] ?? {};
  const resumed = chats.get(migrated) ?? ((own || !hasCompany) && chats.get(last.id));
  return resumed || new Chat({ settings: last.settings ?? {}, inherits: true });
}

function open(next) {
  chat = next;
  draw();
  scrollToEnd();
  if (!chat.turns.length || !matchMedia("(pointer: coarse)").matches) composer.focus();
}

function newChat() {
  const isNew = chat.isBlank && !chat.isDeleted;
  open(isNew ? chat : new Chat({ settings: chat.settings, inherits: true }));
}

async function ask(how) {
  if (chat.running || !settings.confirmValid()) return;
  const [asking, answered] = [chat, how(chat)];
  scrollToEnd();
  composer.focus();
  await answered;
  if (asking === chat && chat.problem?.code === "invalid_api_key") askForKey();
}

function draw() {
  if (chat.isDeleted) return newChat();
  // A chat that has not begun need not stay with a model that it only inherited.
  const gone = ["model", "beside"].find((name) => isGone(chat.settings[name]));
  if (gone && !chat.isWorthKeeping) {
    return chat.show({ settings: { ...chat.settings, [gone]: "" } });
  }
  chat.unseenFailure = null;
  const focused = document.activeElement;
  const scroller = $("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  document.body.classList.toggle("occupied", !!(chat.running || chat.editing));
  showTurns($("turns"), chat, actions);
  composer.show(chat);
  $("attach").hidden = !takesImages(chat);
  showPicker(chat);
  showList(chat, open);
  showProblem();
  if (drawn.id !== chat.id || drawn.settings !== chat.settings) {
    drawn = { id: chat.id, settings: chat.settings };
    settings.showSettings(chat.settings);
    const place = JSON.stringify({ id: chat.id, settings: chat.settings });
    for (const storage of [sessionStorage, localStorage]) storage.setItem("chat", place);
  }
  if (isAtEnd) scrollToEnd(); // unless the reader has scrolled away from the newest text
  if (focused.disabled || !focused.checkVisibility()) composer.focus();
  else if (focused !== document.activeElement) focused.focus(); // it was moved
}

function showProblem() {
  const unsaved = isUnsaved && { message: "this browser cannot keep chats across a reload" };
  const failed = !chat.problem && newestFirst().find((other) => other.unseenFailure);
  const elsewhere = failed && { message: `in “${failed.title}”: ${failed.unseenFailure.message}` };
  const problem = chat.problem ?? (elsewhere || unsaved);
  $("error").hidden = !problem;
  if (!problem) return;
  const field = settings.fieldAtFault(problem);
  let message = settings.inPageWords(problem.message);
  if (field?.name === "key") {
    message = settings.apiKey() ? "the API key is wrong" : "this server needs an API key";
  }
  const words = $("error").querySelector("span");
  if (words.textContent !== sentence(message)) words.textContent = sentence(message);
  $("error").classList.toggle("note", !!problem.isNote);
  $("fix").hidden = !field && !failed;
  $("fix").textContent = failed ? "Open that chat" : "Open Settings";
  $("fix").onclick = () => {
    if (failed) open(failed);
    else if (field.name === "key") askForKey();
    else settings.openSettingsAt(field);
  };
  $("dismiss").onclick = () => {
    if (failed) failed.unseenFailure = null;
    if (problem === unsaved) isUnsaved = false;
    chat.show({ problem: null });
  };
}

function scrollToEnd() {
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function loadModels() {
  if (chat.problem?.code === "invalid_api_key") chat.problem = null;
  return refreshModels().catch((problem) => chat.show({ problem }));
}

async function askForKey() {
  await settings.openSettingsAt(settings.fieldAtFault(chat.problem));
  if (settings.apiKey()) loadModels();
}

function changeSettings(change) {
  if (chat.problem?.param) chat.problem = null;
  chat.save({ settings: { ...chat.settings, ...change }, inherits: false });
}

addEventListener("chats", draw);
addEventListener("unsaved", draw);
addEventListener("tokens", () => {
  frame ??= requestAnimationFrame(() => {
    frame = null;
    draw();
  });
});
addEventListener("focus", () => refreshModels().catch(() => {})); // sending will tell what is wrong
addEventListener("hashchange", () => {
  settings.takeKeyFromLink();
  loadModels();
});
settings.watchSettings(changeSettings);
watchPicker((models) => {
  chat.problem = null;
  chat.save({ settings: { ...chat.settings, ...models } });
});
$("stop").addEventListener("click", () => chat.running?.abort());
$("new-chat").addEventListener("click", newChat);
$("cancel-edit").addEventListener("click", () => cancelEdit(chat));
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || document.querySelector("dialog[open]")) return;
  if (chat.running) chat.running.abort();
  else cancelEdit(chat);
});

// The second half of a double click must not press what the first put under the pointer.
let clicked;
const ignoreStrayClick = (event) => {
  const button = event.target.closest("button");
  const name = button?.ariaLabel ?? button?.textContent;
  if (event.detail < 2) clicked = name;
  else if (button && name !== clicked) {
    event.preventDefault();
    event.stopPropagation();
  }
};
document.addEventListener("click", ignoreStrayClick, { capture: true });

// Leaving the page is a stop, not a failure that would take the last message back.
for (const type of ["beforeunload", "pagehide"]) {
  addEventListener(type, () => chats.forEach((each) => each.running?.abort()));
}

if (composer.text && composer.text !== chat.draft.text) {
  const text = [chat.draft.text, composer.text].filter(Boolean).join("\n");
  chat.save({ draft: { ...chat.draft, text } });
}
open(chat);
document.body.classList.add("ready");
await loadModels();
if (chat.problem?.code === "invalid_api_key") askForKey();

// The conversation. The server keeps no state, so every request carries all turns and images.

import { describeModel, streamChat } from "./api.js";
import { Composer, EMPTY } from "./composer.js";
import { apiKey, askForKey, confirmValid, requestFor, restoreSettings } from "./settings.js";
import { load, save } from "./storage.js";
import { answerTurn, showAnswer, userTurn } from "./turns.js";

const SAVE_EVERY_MS = 2000;
const $ = (id) => document.getElementById(id);

let turns = [];
let running = null; // the AbortController of the answer under way
let editing = null; // the turn's index, and the draft that it displaced

const composer = new Composer({
  onSend: send,
  onEditLast: () => turns.length && edit(turns.length - 2),
  onError: showError,
});

async function send(draft) {
  if (running || !confirmValid()) return;
  const edited = editing;
  const asked = [...turns.slice(0, edited?.index), { role: "user", ...draft }];
  setEditing(null);
  composer.draft = edited?.displaced ?? EMPTY;
  composer.focus();
  if (await answer(asked)) return;
  const meanwhile = composer.draft;
  if (edited) {
    setEditing({ index: edited.index, displaced: meanwhile });
    composer.draft = draft;
  } else {
    const text = [draft.text, meanwhile.text].filter(Boolean).join("\n");
    composer.draft = { text, images: [...draft.images, ...meanwhile.images] };
  }
}

function regenerate() {
  if (running || !confirmValid()) return;
  cancelEdit();
  composer.focus();
  answer(turns.slice(0, -1));
}

/** False if the request failed before any text came. The conversation is then as it was. */
async function answer(asked) {
  const before = turns;
  const request = requestFor(asked);
  const reply = { role: "assistant", text: "", isJson: "structured_outputs" in request };
  const control = (running = new AbortController());
  let after = [...asked, reply];
  showError(null);
  setTurns(after, { toEnd: true });
  try {
    await receive(reply, streamChat(request, apiKey(), control.signal));
    reply.isRepeat = reply.digest === before[asked.length]?.digest;
  } catch (error) {
    if (!control.signal.aborted && reply.text) {
      reply.error = sentence(error.message);
    } else if (!control.signal.aborted) {
      after = before;
      report(error);
    }
  }
  if (running === control) {
    running = null;
    setTurns(after);
  }
  return after !== before;
}

async function receive(reply, chunks) {
  const prose = $("turns").lastChild.querySelector(".prose");
  let [firstAt, frame, savedAt] = [null, null, performance.now()];
  for await (const { choices, usage, seed } of chunks) {
    const [choice] = choices;
    const now = performance.now();
    if (choice?.delta.content) {
      firstAt ??= now;
      reply.text += choice.delta.content;
      frame ??= requestAnimationFrame(() => {
        frame = null;
        followingTheEnd(() => showAnswer(prose, reply));
      });
    }
    if (choice?.finish_reason) {
      Object.assign(reply, { digest: choice.digest, finishReason: choice.finish_reason, seed });
    }
    if (usage) {
      const seconds = (now - (firstAt ?? now)) / 1000;
      Object.assign(reply, { usage, speed: seconds && (usage.completion_tokens - 1) / seconds });
    }
    if (now - savedAt > SAVE_EVERY_MS) {
      savedAt = now;
      save("turns", turns);
    }
  }
}

function setTurns(next, { toEnd = false } = {}) {
  turns = next;
  save("turns", turns);
  const nodes = turns.map((turn, index) => {
    if (turn.role === "user") return userTurn(turn, () => edit(index));
    const isLast = index === turns.length - 1;
    return answerTurn(turn, { isRunning: isLast && !!running, onRegenerate: isLast && regenerate });
  });
  followingTheEnd(() => $("turns").replaceChildren(...nodes), toEnd);
  document.body.classList.toggle("running", !!running);
  $("send").hidden = !!running;
  $("stop").hidden = !running;
}

/** Keeps the newest text in view, unless the reader has scrolled away from it. */
function followingTheEnd(change, always = false) {
  const scroller = $("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (isAtEnd || always) scroller.scrollTop = scroller.scrollHeight;
}

function edit(index) {
  if (running) return;
  setEditing({ index, displaced: editing?.displaced ?? composer.draft });
  composer.draft = turns[index];
  composer.focus();
}

function cancelEdit() {
  if (!editing) return;
  composer.draft = editing.displaced;
  setEditing(null);
  composer.focus();
}

function setEditing(next) {
  editing = next;
  save("editing", editing);
  $("editing").hidden = !editing;
  [...$("turns").children].forEach((node, index) => {
    node.classList.toggle("to-replace", index >= (editing?.index ?? Infinity));
  });
}

function stop() {
  running?.abort();
  composer.focus();
}

function newChat() {
  stop();
  running = null;
  cancelEdit();
  showError(null);
  setTurns([]);
}

function report(error) {
  if (error.code !== "invalid_api_key") return showError(error.message);
  showError(apiKey() ? "the API key is wrong" : "this server needs an API key, under Settings");
  askForKey().then(() => apiKey() && showModel({ quietly: true }));
}

function showError(message) {
  $("error").hidden = !message;
  $("error").firstElementChild.textContent = message ? sentence(message) : "";
}

function sentence(message) {
  const capitalised = message.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  return /[.?]$/.test(capitalised) ? capitalised : `${capitalised}.`;
}

async function showModel({ quietly = false } = {}) {
  try {
    const model = await describeModel(apiKey());
    $("model").textContent = model.id.split(/[\\/]/).findLast(Boolean);
    $("model").title = `${model.id}, fingerprint ${model.system_fingerprint}`;
    composer.takesImages = model.input_modalities.includes("image");
    if (quietly) showError(null);
  } catch (error) {
    if (quietly) showError(error.message);
    else report(error);
  }
}

$("stop").addEventListener("click", stop);
$("new-chat").addEventListener("click", newChat);
$("cancel-edit").addEventListener("click", cancelEdit);
$("error").lastElementChild.addEventListener("click", () => showError(null));
addEventListener("unsaved", () => showError("this browser cannot keep the chat across a reload"), {
  once: true,
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || $("settings").open) return;
  if (running) stop();
  else cancelEdit();
});
// Leaving the page is a stop, not a failure that would take the last message back.
for (const type of ["beforeunload", "pagehide"]) addEventListener(type, () => running?.abort());

const [savedTurns, savedEditing] = await Promise.all([
  load("turns"),
  load("editing"),
  restoreSettings(),
  composer.restore(),
]);
setTurns(savedTurns ?? [], { toEnd: true });
setEditing(savedEditing ?? null);
document.body.classList.add("ready");
await showModel();

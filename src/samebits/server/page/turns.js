// How the turns of a conversation look.

import { copy, copyButton, element, icon, iconButton, sentence } from "./dom.js";
import { picture } from "./images.js";
import { codeBlock, showMarkdown } from "./markdown.js";

const shown = new WeakMap(); // by node: its turn, and what its foot was made for

/** A turn that `parent` already shows keeps its node, and so its selection, focus and folds. */
export function showTurns(parent, { turns, editing, running, runsIn }, actions) {
  turns.forEach((turn, index) => {
    let node = parent.children[index];
    if (shown.get(node)?.turn !== turn) {
      const [old, isUser] = [node, turn.role === "user"];
      node = isUser ? userTurn(turn, index, actions) : answerTurn();
      if (old) old.replaceWith(node);
      else parent.append(node);
      shown.set(node, { turn });
    }
    node.classList.toggle("to-replace", index >= (editing?.index ?? Infinity));
    if (turn.role === "user") return;
    const isLast = index === turns.length - 1;
    const isRunning = isLast && !!(running || runsIn);
    const state = `${isLast} ${isRunning}`;
    if (!isRunning && shown.get(node).state === state) return;
    shown.get(node).state = state;
    showAnswer(node, turn, isRunning);
    const foot = isRunning ? [] : footOf(turn, index, isLast, actions);
    node.lastChild.replaceChildren(...foot);
  });
  while (parent.children.length > turns.length) parent.lastChild.remove();
}

function userTurn(turn, index, { onEdit, onVersion }) {
  const { text, images } = turn;
  const edit = iconButton("edit", "Edit", () => onEdit(index));
  edit.classList.add("edit", "when-idle");
  return element(
    "article",
    { class: "turn user", "aria-label": "You" },
    images.length > 0 && element("div", { class: "pictures" }, images.map(picture)),
    element("div", { class: "line" }, edit, text && element("p", { dir: "auto" }, text)),
    versionSwitch(turn, index, onVersion),
  );
}

function answerTurn() {
  const summary = element("summary", {}, element("span"), icon("next"));
  const prose = () => element("div", { class: "prose", dir: "auto" });
  return element(
    "article",
    { class: "turn answer", "aria-label": "Model" },
    element("details", { class: "thinking" }, summary, prose()),
    prose(),
    element("div"),
  );
}

function showAnswer(node, { text, reasoning = "", isJson, usage }, isRunning) {
  const [thinking, prose] = node.children;
  const tokens = usage?.completion_tokens_details?.reasoning_tokens;
  const label = tokens ? `Thought for ${counted(tokens)}` : "Thoughts";
  node.ariaBusy = String(isRunning);
  thinking.hidden = !reasoning;
  thinking.querySelector("span").textContent = isRunning && !text ? "Thinking…" : label;
  showMarkdown(thinking.lastChild, reasoning);
  if (isJson && text) prose.replaceChildren(codeBlock(text, "json"));
  else showMarkdown(prose, text);
}

function footOf(answer, index, isLast, { onRegenerate, onVersion }) {
  const actions = element(
    "span",
    { class: "actions" },
    copyButton("Copy answer", answer.text),
    isLast && iconButton("again", "Regenerate", onRegenerate),
    versionSwitch(answer, index, onVersion),
  );
  const notice = (kind, text) => element("p", { class: kind }, sentence(text));
  return [
    ...(answer.warnings ?? []).map((warning) => notice("notice note", warning)),
    ...(answer.error ? [notice("notice", answer.error)] : []),
    element("div", { class: "facts" }, actions, facts(answer)),
  ];
}

function versionSwitch({ earlier = [], later = [] }, index, onVersion) {
  if (!earlier.length && !later.length) return null;
  const step = (name, label, by, others) => {
    const button = iconButton(name, label, () => onVersion(index, earlier.length + by));
    return Object.assign(button, { disabled: !others.length });
  };
  return element(
    "span",
    { class: "versions when-idle" },
    step("back", "Previous version", -1, earlier),
    `${earlier.length + 1} / ${earlier.length + 1 + later.length}`,
    step("next", "Next version", 1, later),
  );
}

function facts({ text, reasoning, model, usage, timing, seed, digest, ...ending }) {
  const fact = (words, title) => element("span", title ? { title } : {}, words);
  if (!usage) return ending.error ? [] : [fact("Stopped")];
  const [prompt, cached] = [usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens];
  const speed = timing?.tokens_per_second;
  const title = `Digest ${digest}. Click to copy`;
  const chip = element("button", { type: "button", class: "digest", title });
  chip.append(element("span", {}, digest.slice(0, 12)));
  chip.addEventListener("click", () => copy(digest));
  const cut = `Cut off at the token limit${reasoning && !text ? ", while thinking" : ""}`;
  return [
    model && fact(model, "The adapter that answered"),
    fact(counted(usage.completion_tokens)),
    speed && fact(`${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`, "After the first token"),
    cached && fact(`${cached} of ${prompt} cached`, "Prompt tokens that were not computed again"),
    fact(`seed ${seed}`, "Enter it under Settings to get this answer again"),
    chip,
    ending.isRepeat && element("span", { class: "same" }, icon("check"), "Same bits as before"),
    ending.finishReason === "length" && element("span", { class: "cut" }, cut),
  ];
}

function counted(tokens) {
  return `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
}

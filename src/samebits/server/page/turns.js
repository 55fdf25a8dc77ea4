// How the turns of a conversation look.

import { copy, copyButton, element, icon, iconButton, sentence } from "./dom.js";
import { picture } from "./images.js";
import { codeBlock, showMarkdown } from "./markdown.js";
import { nameOf } from "./models.js";
import { answersOf, hasCome } from "./pairs.js";

const shown = new WeakMap(); // by node: its turn
const states = new WeakMap(); // by node: what its foot was made for
const raw = new WeakSet(); // the answers that are shown as the model wrote them

/** A turn that `parent` already shows keeps its node, and so its selection, focus and folds. */
export function showTurns(parent, { turns, editing, running, runsIn }, actions) {
  const lastAnswers = turns.slice(-1).flatMap(answersOf);
  const leftOut = Math.min(...lastAnswers.map((answer) => answer.leftOut ?? 0));
  turns.forEach((turn, index) => {
    let node = parent.children[index];
    if (shown.get(node) !== turn) {
      const old = node;
      if (turn.role === "user") node = userTurn(turn, index, actions);
      else node = turn.beside ? pairTurn(turn) : answerNode();
      node.classList.add("turn");
      if (old) old.replaceWith(node);
      else parent.append(node);
      shown.set(node, turn);
    }
    node.classList.toggle("to-replace", index >= (editing?.index ?? Infinity));
    node.classList.toggle("left-out", index < leftOut);
    if (turn.role === "user") return;
    const isLast = index === turns.length - 1;
    const isOpen = isLast && !!(running || runsIn);
    answersOf(turn).forEach((answer, side) => {
      const own = turn.beside ? node.children[side] : node;
      const isRunning = isOpen && !answer.isOver;
      if (!hasChanged(own, `${isLast} ${isRunning}`) && !isRunning) return;
      showAnswer(own, answer, isRunning);
      const place = { index, side, isLast, isPaired: !!turn.beside };
      const foot = isRunning ? waitOf(answer) : footOf(own, answer, place, actions);
      own.lastChild.replaceChildren(...foot);
    });
    if (turn.beside && hasChanged(node, isOpen)) {
      node.lastChild.replaceWith(pairFoot(turn, index, actions));
    }
  });
  while (parent.children.length > turns.length) parent.lastChild.remove();
}

function hasChanged(node, state) {
  const before = states.get(node);
  states.set(node, state);
  return state !== before;
}

function userTurn(turn, index, { onEdit, onVersion }) {
  const { text, images } = turn;
  const edit = iconButton("edit", "Edit", () => onEdit(index));
  edit.classList.add("edit", "when-idle");
  return element(
    "article",
    { class: "user", "aria-label": "You" },
    images.length > 0 && element("div", { class: "pictures" }, images.map(picture)),
    element("div", { class: "line" }, edit, text && element("p", { dir: "auto" }, text)),
    versionSwitch(turn, index, onVersion),
  );
}

function pairTurn(turn) {
  const attributes = { class: "pair", role: "group", "aria-label": "Two answers" };
  const answers = answersOf(turn).map(({ model }) => answerNode(author(model)));
  return element("div", attributes, answers, element("div"));
}

function pairFoot(turn, index, { onVersion }) {
  const isSame = turn.digest && turn.digest === turn.beside.digest;
  const parts = [versionSwitch(turn, index, onVersion), isSame && same("Same bits on both sides")];
  return element("div", { class: "facts" }, parts);
}

function answerNode(head) {
  const summary = element("summary", {}, element("span"), icon("next"));
  const prose = () => element("div", { class: "prose", dir: "auto" });
  const thinking = element("details", { class: "thinking" }, summary, prose());
  return element("article", { class: "answer" }, head, thinking, prose(), element("div"));
}

function showAnswer(node, answer, isRunning) {
  const { text, reasoning = "", isJson, usage, model } = answer;
  const [thinking, prose] = node.querySelectorAll(":scope > :is(.thinking, .prose)");
  const tokens = usage?.completion_tokens_details?.reasoning_tokens;
  const label = tokens ? `Thought for ${counted(tokens, "token")}` : "Thoughts";
  node.ariaLabel = model ? `Model ${nameOf(model)}` : "Model";
  node.ariaBusy = String(isRunning);
  thinking.hidden = !reasoning;
  thinking.querySelector("span").textContent = isRunning && !text ? "Thinking…" : label;
  const show = (parent, source, isCode) => {
    if (raw.has(answer)) parent.replaceChildren(element("pre", { class: "raw" }, source));
    else if (isCode && source) parent.replaceChildren(codeBlock(source, "json"));
    else showMarkdown(parent, source, isRunning);
  };
  show(thinking.lastChild, reasoning);
  show(prose, text, isJson);
}

function waitOf({ isLoading }) {
  return isLoading ? [element("div", { class: "facts" }, "Waiting for the model to load…")] : [];
}

function footOf(node, answer, { index, side, isLast, isPaired }, { onRegenerate, onVersion }) {
  const rawSwitch = iconButton("raw", "Raw text", () => {
    if (!raw.delete(answer)) raw.add(answer);
    rawSwitch.ariaPressed = raw.has(answer);
    showAnswer(node, answer, false);
  });
  rawSwitch.ariaPressed = raw.has(answer);
  const again = iconButton("again", "Regenerate", () => onRegenerate(side));
  again.classList.add("again");
  const actions = element(
    "span",
    { class: "actions" },
    hasCome(answer) && [copyButton("Copy answer", answer.text), rawSwitch],
    isLast && again,
    !isPaired && versionSwitch(answer, index, onVersion),
  );
  const notice = (kind, text) => element("p", { class: kind }, sentence(text));
  const { model, leftOut, unseenImages, borrowed, fillsContext, warnings = [] } = answer;
  const notes = [
    leftOut && `the chat is too long, so the model did not see its first ${leftOut} messages`,
    fillsContext && isLast && index > leftOut + 1 && "Regenerate leaves out old turns to make room",
    unseenImages && `the model reads only text, and did not see ${counted(unseenImages, "image")}`,
    ...warnings,
  ];
  const origin = isPaired
    ? hasCome(answer) && borrowed && fact(`saw ${counted(borrowed, "answer")} by another model`)
    : author(model);
  return [
    ...notes.filter((note) => note && hasCome(answer)).map((note) => notice("notice note", note)),
    ...(answer.error ? [notice("notice", answer.error)] : []),
    element("div", { class: "facts" }, actions, origin, facts(answer)),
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

function facts({ text, reasoning, usage, timing, seed, date, digest, ...ending }) {
  if (!usage) return !ending.error && fact("Stopped");
  const [prompt, cached] = [usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens];
  const speed = timing?.tokens_per_second;
  const title = `Digest ${digest}. Click to copy`;
  const chip = element("button", { type: "button", class: "digest", title });
  chip.append(element("span", {}, digest.slice(0, 12)));
  chip.addEventListener("click", () => copy(digest));
  const limit = ending.fillsContext ? "the end of the context" : "the token limit";
  const cut = `Cut off at ${limit}${reasoning && !text ? ", while thinking" : ""}`;
  const again = "Enter the seed and the date under Settings to get this answer again";
  return [
    fact(counted(usage.completion_tokens, "token")),
    speed && fact(`${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`, "After the first token"),
    cached && fact(`${cached} of ${prompt} cached`, "Prompt tokens that were not computed again"),
    fact(`seed ${seed}`, again),
    date && fact(`date ${date}`, again),
    chip,
    ending.isRepeat && same("Same bits as before"),
    ending.finishReason === "length" && element("span", { class: "cut" }, cut),
  ];
}

function fact(words, title) {
  return element("span", title ? { title } : {}, words);
}

function author(model) {
  return model && fact(nameOf(model), `Answered by ${model}`);
}

function same(words) {
  return element("span", { class: "same" }, icon("check"), words);
}

function counted(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

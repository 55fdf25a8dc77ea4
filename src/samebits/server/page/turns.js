// How the turns of a conversation look.

import { copy, copyButton, element, icon, iconButton } from "./dom.js";
import { codeBlock, showMarkdown } from "./markdown.js";

export function userTurn({ text, images }, onEdit) {
  const pictures = images.map(({ url, name }) => element("img", { src: url, alt: name }));
  const edit = iconButton("edit", "Edit", onEdit);
  edit.classList.add("when-idle");
  return element(
    "article",
    { class: "turn user", "aria-label": "You" },
    pictures.length > 0 && element("div", { class: "pictures" }, pictures),
    element("div", { class: "line" }, edit, text && element("p", { dir: "auto" }, text)),
  );
}

export function answerTurn(answer, { isRunning, onRegenerate }) {
  const regenerate = onRegenerate && iconButton("again", "Regenerate", onRegenerate);
  const prose = element("div", { class: "prose", dir: "auto" });
  showAnswer(prose, answer);
  return element(
    "article",
    { class: "turn answer", "aria-label": "Model", "aria-busy": isRunning },
    prose,
    answer.error && element("p", { class: "notice" }, answer.error),
    !isRunning &&
      element(
        "div",
        { class: "facts" },
        element("span", { class: "actions" }, copyButton("Copy answer", answer.text), regenerate),
        facts(answer),
      ),
  );
}

export function showAnswer(prose, { text, isJson }) {
  if (isJson && text) prose.replaceChildren(codeBlock(text, "json"));
  else showMarkdown(prose, text);
}

function facts({ usage, speed, seed, digest, finishReason, error, isRepeat }) {
  const fact = (text, title) => element("span", title ? { title } : {}, text);
  if (!usage) return error ? [] : [fact("Stopped")];
  const { prompt_tokens: prompt, completion_tokens: tokens } = usage;
  const cached = usage.prompt_tokens_details.cached_tokens;
  const title = `Digest ${digest}. Click to copy`;
  const chip = element("button", { type: "button", class: "digest", title }, digest.slice(0, 12));
  chip.addEventListener("click", () => copy(digest));
  return [
    fact(`${tokens} ${tokens === 1 ? "token" : "tokens"}`),
    speed && fact(`${speed.toFixed(speed < 100 ? 1 : 0)} tokens/s`, "After the first token"),
    cached && fact(`${cached} of ${prompt} cached`, "Prompt tokens that were not computed again"),
    fact(`seed ${seed}`, "Enter it under Settings to get this answer again"),
    chip,
    isRepeat && element("span", { class: "same" }, icon("check"), "Same bits as before"),
    finishReason === "length" && element("span", { class: "cut" }, "Cut off at the token limit"),
  ];
}

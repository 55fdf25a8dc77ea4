// The models in the bar: only a name where there is one, otherwise a choice, or two to compare.

import { element, sentence } from "./dom.js";
import { cardOf, isGone, models, modelsOf, nameOf } from "./models.js";

const $ = (id) => document.getElementById(id);
const [name, compare, hint] = [$("model"), $("compare"), $("model-hint")];
const choices = [$("model-choice"), $("beside-choice")];

const HISTORY = "Each model sees its own earlier answers, and another's only where it gave none.";

let drawn; // the choices are left alone while they are right, since one may be open

/** `onChange` gets the settings that name a chat's models. */
export function watchPicker(onChange) {
  const [first, second] = choices;
  const change = (beside) => onChange({ model: first.value, beside });
  for (const choice of choices) choice.addEventListener("change", () => change(second.value));
  compare.addEventListener("click", () => {
    change(second.value ? "" : models.find(({ id }) => id !== first.value).id);
  });
}

export function showPicker(chat) {
  if (!models) return;
  const chosen = modelsOf(chat);
  const hasPairs = chat.turns.some((turn) => turn.beside);
  const state = JSON.stringify([chosen, hasPairs, models]);
  if (state === drawn) return;
  drawn = state;

  const isComparing = chosen.length > 1;
  const hasChoice = isComparing || models.length > 1 || chosen.some(isGone);
  choices.forEach((choice, side) => {
    const id = hasChoice ? chosen[side] : null;
    choice.replaceChildren(...(id ? options(id) : []));
    choice.value = choice.title = id ?? "";
    choice.hidden = !id;
    choice.ariaInvalid = !!id && !!troubleWith(id);
  });
  const card = hasChoice ? null : cardOf(chosen[0]);
  name.hidden = !card;
  name.textContent = card ? nameOf(card.id) : "";
  name.title = [card?.id, card?.system_fingerprint].filter(Boolean).join(", fingerprint ");
  compare.hidden = !isComparing && models.length < 2;
  compare.ariaPressed = isComparing;
  document.body.classList.toggle("comparing", isComparing);
  document.body.classList.toggle("wide", isComparing || hasPairs);

  const warning = [...new Set(chosen.map(troubleWith))].join(" ").trim();
  hint.className = warning ? "notice note" : "";
  hint.textContent = warning || (isComparing || hasPairs ? HISTORY : "");
}

function options(chosen) {
  const served = models.filter(({ parent }) => !parent).flatMap(({ id: base }) => {
    const adapters = models.filter(({ parent }) => parent === base).map(({ id }) => option(id));
    const group = element("optgroup", { label: `Adapters of ${nameOf(base)}` }, adapters);
    return adapters.length ? [option(base), group] : [option(base)];
  });
  return isGone(chosen) ? [...served, option(chosen)] : served;
}

function option(id) {
  const remark = isGone(id) ? " (not served)" : cardOf(id).error ? " (cannot load)" : "";
  return element("option", { value: id }, nameOf(id) + remark);
}

function troubleWith(id) {
  if (!models.length) return "This server has no model that can chat.";
  if (isGone(id)) return `This server no longer has ${nameOf(id)}. Choose another at the top.`;
  return cardOf(id).error ? sentence(cardOf(id).error) : "";
}

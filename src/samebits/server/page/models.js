// What the server serves, and which of it a chat talks to.

import { listModels } from "./api.js";
import { apiKey } from "./settings.js";

/** The cards of the models that can chat, once known. One with an `error` may have null fields. */
export let models = null;

/** The server may have been started again, with other models, at any time. */
export async function refreshModels(signal) {
  const served = await listModels(apiKey(), signal);
  models = served.filter(({ task }) => (task ?? "generate") === "generate");
  models.sort((one, other) => !!one.error - !!other.error); // the first is the default
  dispatchEvent(new Event("chats"));
}

/** One id, or two side by side. A chat stays with its model, whatever the server's default is. */
export function modelsOf({ settings: { model, beside }, turns }) {
  const first = model || turns.findLast((turn) => turn.model)?.model || models?.[0]?.id;
  return beside ? [first, beside] : [first];
}

export function cardOf(id) {
  return models?.find((card) => card.id === id);
}

export function isGone(id) {
  return !!id && !!models && !cardOf(id);
}

export function readsOnlyText(id) {
  return cardOf(id)?.input_modalities?.includes("image") === false;
}

/** Without its owner, unless another model would then have the same name. */
export function nameOf(id) {
  const short = (whole) => whole.split(/[\\/]/).findLast(Boolean);
  return models?.some((other) => other.id !== id && short(other.id) === short(id)) ? id : short(id);
}

// The model's name in the bar, which is a choice where the server also has adapters.

import { element } from "./dom.js";

const [name, choice] = ["model", "model-choice"].map((id) => document.getElementById(id));

/** `chosen` is an id, or nothing for the base. A chat keeps one that is no longer served. */
export function showModels(models, chosen = "") {
  const base = models.find(({ parent }) => !parent);
  if (!base) return;
  const labels = new Map(models.map((one) => (one === base ? ["", short(one)] : [one.id, one.id])));
  if (!labels.has(chosen)) labels.set(chosen, `${chosen} (not served)`);
  choice.replaceChildren(...[...labels].map(([value, text]) => element("option", { value }, text)));
  choice.value = chosen;
  choice.hidden = labels.size < 2;
  name.hidden = !choice.hidden;
  name.textContent = short(base);
  name.title = `${base.id}, fingerprint ${base.system_fingerprint}`;
  document.getElementById("attach").hidden = !base.input_modalities.includes("image");
}

function short({ id }) {
  return id.split(/[\\/]/).findLast(Boolean);
}

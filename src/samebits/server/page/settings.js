// The settings sheet. Its form is the only copy of the settings.

import { load, save } from "./storage.js";

const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");
const opener = document.getElementById("open-settings");
const fields = form.elements;
const numbers = [...form.querySelectorAll("[type=number]")];
const saved = [fields.system, fields.schema, ...numbers];

export async function restoreSettings() {
  const values = (await load("settings")) ?? {};
  for (const field of saved) field.value = values[field.name] ?? "";
  fields.key.value = sessionStorage.getItem("key") ?? "";
  document.getElementById("key-field").hidden = !fields.key.value;
  review();
}

export function apiKey() {
  return fields.key.value.trim();
}

/** Resolves when the sheet closes. */
export function askForKey() {
  document.getElementById("key-field").hidden = false;
  dialog.showModal();
  fields.key.select();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

/** Opens the sheet at the first setting that is wrong, if any is. */
export function confirmValid() {
  if (form.checkValidity()) return true;
  dialog.showModal();
  return form.reportValidity();
}

export function requestFor(turns) {
  const messages = turns.map(({ role, text, images = [] }) => {
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    if (text) parts.push({ type: "text", text });
    return { role, content: images.length ? parts : text };
  });
  if (fields.system.value.trim()) messages.unshift({ role: "system", content: fields.system.value });
  const request = { messages };
  for (const field of numbers) if (field.value) request[field.name] = field.valueAsNumber;
  // As text, since JavaScript would reorder numeric keys and round large numbers.
  if (fields.schema.value.trim()) request.structured_outputs = { json: fields.schema.value };
  return request;
}

function review() {
  try {
    JSON.parse(fields.schema.value.trim() || "{}");
    fields.schema.setCustomValidity("");
  } catch (error) {
    fields.schema.setCustomValidity(`This is not JSON: ${error.message}`);
  }
  opener.classList.toggle("changed", saved.some((field) => field.value));
}

function changed() {
  review();
  save("settings", Object.fromEntries(saved.map((field) => [field.name, field.value])));
  sessionStorage.setItem("key", fields.key.value);
}

form.addEventListener("input", changed);
opener.addEventListener("click", () => dialog.showModal());
dialog.addEventListener("mousedown", (event) => event.target === dialog && dialog.close());
document.getElementById("reset-settings").addEventListener("click", () => {
  for (const field of saved) field.value = "";
  changed();
});

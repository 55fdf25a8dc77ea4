// The settings sheet. A chat keeps its settings as they were typed, by the name of their field.

import { closeOnBackdrop } from "./dom.js";
import { schemaHint } from "./schemas.js";
import { newId } from "./storage.js";

const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");
const opener = document.getElementById("open-settings");
const fields = form.elements;
const numbers = [...form.querySelectorAll("[type=number]")];
const kept = [fields.system, fields.thinking, fields.schema, fields.date, ...numbers];

// Browsers behind one proxy share an address and a key. The salt keeps their caches apart.
const salt = localStorage.getItem("salt") ?? newId("salt");
localStorage.setItem("salt", salt);

export function watchSettings(onChange) {
  const changed = () => {
    review();
    onChange(Object.fromEntries(kept.map((field) => [field.name, field.value])));
  };
  for (const field of kept) field.addEventListener("input", changed);
  document.getElementById("reset-settings").addEventListener("click", () => {
    for (const field of kept) field.value = "";
    changed();
  });
}

export function showSettings(settings) {
  for (const field of kept) {
    const value = settings[field.name] ?? "";
    if (field.value !== value) field.value = value; // or a half-typed number would be wiped
  }
  review();
}

/** Those of a request, but for the model and the system prompt. */
export function requestFields(settings) {
  const date = settings.date || today();
  const request = { date, cache_salt: salt };
  for (const { name } of numbers) if (settings[name]) request[name] = Number(settings[name]);
  // As text, since JavaScript would reorder numeric keys and round large numbers.
  if (settings.schema?.trim()) request.structured_outputs = { json: settings.schema };
  if (settings.thinking) {
    const thinks = settings.thinking === "on";
    request.chat_template_kwargs = { enable_thinking: thinks };
  }
  return request;
}

/** The server's messages speak of a request's fields. */
export function inPageWords(message) {
  return message.replace(/^(json|structured_outputs): /, "the JSON schema: ");
}

/** The field that a server's error is about, if there is one. */
export function fieldAtFault({ code, param }) {
  if (code === "invalid_api_key") return fields.key;
  if (/^(json|structured_outputs)\b/.test(param) || code === "invalid_answer") return fields.schema;
  return kept.find(({ name }) => name === param);
}

export function apiKey() {
  return fields.key.value.trim();
}

/** Takes the key from a link that ends in `#key=…`, and out of the address bar. */
export function takeKeyFromLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key) {
    sessionStorage.setItem("key", key);
    history.replaceState(null, "", location.pathname + location.search);
  }
  fields.key.value = sessionStorage.getItem("key") ?? "";
  fields.key.closest("label").hidden = !fields.key.value;
}

/** Resolves when the sheet closes. */
export function openSettingsAt(field) {
  field.closest("label").hidden = false;
  dialog.showModal();
  field.focus();
  if (field === fields.key) field.select();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

/** Opens the sheet at the first setting that is wrong, if any is. */
export function confirmValid() {
  if (form.checkValidity()) return true;
  dialog.showModal();
  return form.reportValidity();
}

/** Where the user is, which the server may not be. */
function today() {
  const now = new Date();
  return new Date(now - now.getTimezoneOffset() * 60_000).toISOString().slice(0, 10);
}

function review() {
  try {
    JSON.parse(fields.schema.value.trim() || "{}");
    fields.schema.setCustomValidity("");
  } catch (error) {
    fields.schema.setCustomValidity(`This is not JSON: ${error.message}`);
  }
  const hint = schemaHint(fields.schema.value).replace(" in Settings", "");
  document.getElementById("schema-hint").textContent = hint;
  opener.classList.toggle("changed", kept.some((field) => field.value));
}

takeKeyFromLink();
fields.key.addEventListener("input", () => sessionStorage.setItem("key", fields.key.value));
opener.addEventListener("click", () => dialog.showModal());
closeOnBackdrop(dialog);

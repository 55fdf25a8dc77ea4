// The message that is being written: its text, and its images by button, paste or drop.

import { element, iconButton } from "./dom.js";
import { load, save } from "./storage.js";

const form = document.getElementById("composer");
const box = document.getElementById("draft");
const files = document.getElementById("files");
const attach = document.getElementById("attach");

export const EMPTY = { text: "", images: [] };

export class Composer {
  #images = [];
  #reading = 0; // files that will soon be images
  #onError;

  constructor({ onSend, onEditLast, onError }) {
    this.#onError = onError;
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#canSend) onSend(this.draft);
    });
    box.addEventListener("input", () => this.#textChanged());
    box.addEventListener("keydown", (event) => {
      const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
      if (event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard) {
        event.preventDefault();
        form.requestSubmit();
      } else if (event.key === "ArrowUp" && !box.value && !this.#images.length) {
        event.preventDefault();
        onEditLast();
      }
    });
    attach.addEventListener("click", () => files.click());
    files.addEventListener("change", () => {
      this.#add([...files.files]);
      files.value = ""; // or the same file could not be chosen again
    });
    document.addEventListener("paste", ({ clipboardData }) => {
      // Office programs put a picture of copied text beside the text itself.
      const isText = clipboardData.getData("text/html") && clipboardData.getData("text/plain");
      if (!isText) this.#add([...clipboardData.files]);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        form.classList.toggle("drop-target", type === "dragover");
        if (type === "drop") this.#add([...event.dataTransfer.files]);
      });
    }
  }

  async restore() {
    const [text, images] = await Promise.all([load("draft-text"), load("draft-images")]);
    this.draft = { text: box.value || (text ?? ""), images: images ?? [] };
  }

  get draft() {
    return { text: box.value, images: this.#images };
  }

  set draft({ text, images }) {
    box.value = text;
    this.#setImages(images);
  }

  set takesImages(takes) {
    attach.hidden = !takes;
  }

  focus() {
    box.focus();
  }

  get #canSend() {
    return !this.#reading && (box.value.trim() !== "" || this.#images.length > 0);
  }

  async #add(chosen) {
    if (chosen.length && attach.hidden) return this.#onError("this model reads only text");
    this.#reading += chosen.length;
    for (const file of chosen) {
      const url = await dataUrl(file).catch(() => "");
      this.#reading--;
      const isImage = url.startsWith("data:image/");
      if (!isImage) this.#onError(`the file ${file.name} is not an image that can be read`);
      this.#setImages(isImage ? [...this.#images, { name: file.name, url }] : this.#images);
      this.focus();
    }
  }

  #setImages(images) {
    this.#images = images;
    const thumbnails = images.map((image) => {
      const remove = iconButton("close", `Remove ${image.name}`, () => {
        this.#setImages(this.#images.filter((other) => other !== image));
        this.focus();
      });
      return element("li", {}, element("img", { src: image.url, alt: image.name }), remove);
    });
    document.getElementById("thumbnails").replaceChildren(...thumbnails);
    save("draft-images", images);
    this.#textChanged();
  }

  #textChanged() {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
    document.getElementById("send").disabled = !this.#canSend;
    save("draft-text", box.value);
  }
}

/** The file's own bytes, never redrawn, so that the page gets what any other client would. */
function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

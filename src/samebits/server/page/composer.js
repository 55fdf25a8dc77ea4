// The message that is being written: its text, and its images by button, paste or drop.

import { element, iconButton } from "./dom.js";
import { picture } from "./images.js";

const $ = (id) => document.getElementById(id);
const [form, box, files] = [$("composer"), $("draft"), $("files")];

export class Composer {
  #text = null;
  #images = null;
  #attaching = 0;
  #onChange;

  constructor({ onChange, onSend, onFiles, onEditLast }) {
    this.#onChange = onChange;
    const add = (chosen) => chosen.length && onFiles([...chosen]);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!$("send").disabled) onSend();
    });
    box.addEventListener("input", () => onChange({ text: box.value }));
    box.addEventListener("keydown", (event) => {
      const hasKeyboard = !matchMedia("(pointer: coarse)").matches;
      if (event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard) {
        event.preventDefault();
        form.requestSubmit();
      } else if (event.key === "ArrowUp" && !box.value && !this.#images?.length) {
        event.preventDefault();
        onEditLast();
      }
    });
    $("attach").addEventListener("click", () => files.click());
    files.addEventListener("change", () => {
      add(files.files);
      files.value = ""; // or the same file could not be chosen again
    });
    document.addEventListener("paste", ({ clipboardData }) => {
      // Office programs put a picture of copied text beside the text itself.
      const isText = clipboardData.getData("text/html") && clipboardData.getData("text/plain");
      if (!isText) add(clipboardData.files);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        form.classList.toggle("drop-target", type === "dragover");
        if (type === "drop") add(event.dataTransfer.files);
      });
    }
  }

  show({ draft: { text, images }, editing, attaching, running }) {
    if (text !== this.#text) {
      this.#text = text;
      if (box.value !== text) box.value = text; // or the caret would jump
      box.style.height = "auto";
      box.style.height = `${box.scrollHeight}px`;
    }
    if (images !== this.#images || attaching !== this.#attaching) {
      [this.#images, this.#attaching] = [images, attaching];
      const coming = Array.from({ length: attaching }, () =>
        element("li", { class: "picture coming", "aria-label": "Reading a file" }),
      );
      $("thumbnails").replaceChildren(...images.map((image) => this.#thumbnail(image)), ...coming);
    }
    $("editing").hidden = !editing;
    $("send").disabled = attaching > 0 || (!text.trim() && !images.length);
    $("send").hidden = !!running;
    $("stop").hidden = !running;
  }

  /** Before a chat is shown, this is what a quick user has already typed. */
  get text() {
    return box.value;
  }

  focus() {
    box.focus();
  }

  #thumbnail(image) {
    const remove = iconButton("close", `Remove ${image.name}`, () => {
      this.#onChange({ images: this.#images.filter((other) => other !== image) });
    });
    return element("li", {}, picture(image), remove);
  }
}

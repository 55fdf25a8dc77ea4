// The first page kept one chat, under five keys, with every image as a data URL in its place.

import { Chat } from "./chats.js";
import { readImage } from "./images.js";
import { result, transact, write } from "./storage.js";

const KEYS = ["turns", "draft-text", "draft-images", "editing", "settings"];

/** Moves that chat into the list, and gives its id. A failure leaves it where it was. */
export async function migrate() {
  const read = (store) => Promise.all(KEYS.map((key) => result(store.get(key))));
  const stored = await transact("readonly", read).catch(() => []);
  const [turns = [], text = "", images = [], editing = null, settings = {}] = stored;
  if (!turns.length && !text && !images.length && !Object.values(settings).some(Boolean)) return;

  const contents = new Map();
  const convert = async ({ name, url }) => {
    const bytes = atob(url.slice(url.indexOf(",") + 1));
    const array = new Uint8Array(bytes.length).map((_, at) => bytes.charCodeAt(at));
    const [image] = await readImage(new File([array], name));
    contents.set(image.id, new Blob([url]));
    return image;
  };
  const draft = { text, images };
  for (const holder of [...turns, draft, editing?.displaced]) {
    if (holder?.images) holder.images = await Promise.all(holder.images.map(convert));
  }

  const { record } = new Chat({ turns, draft, editing, settings });
  return write(async (store) => {
    if ((await read(store)).every((value) => value === undefined)) return; // another tab was first
    for (const [id, content] of contents) store.put(content, id);
    store.put(record, record.id);
    for (const key of KEYS) store.delete(key);
    return record.id;
  });
}

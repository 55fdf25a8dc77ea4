// What can be done in a chat.

import { checkImage } from "./api.js";
import { NO_DRAFT } from "./chats.js";
import { sentence } from "./dom.js";
import { keepImage, readImage } from "./images.js";
import { cardOf, modelsOf, readsOnlyText } from "./models.js";
import { answersOf, asTurn, hasCome } from "./pairs.js";
import { newReply, receive } from "./replies.js";
import { apiKey } from "./settings.js";
import { withNewVersion } from "./versions.js";

export async function send(chat) {
  const { turns: before, draft, editing } = chat;
  const replies = modelsOf(chat).map((model) => newReply(chat.settings, model));
  const asked = [{ role: "user", ...draft }, asTurn(replies)];
  const turns = withNewVersion(before, editing?.index ?? before.length, asked);
  chat.show({ running: new AbortController(), problem: null });
  chat.save({ turns, editing: null, draft: editing?.displaced ?? NO_DRAFT });
  if ((await receive(chat)) || (!editing && !chat.problem)) return chat.save({ turns });

  const { text, images } = chat.draft; // written in the meantime
  if (editing) {
    chat.save({ turns: before, draft, editing: { ...editing, displaced: chat.draft } });
  } else {
    const both = [draft.text, text].filter(Boolean).join("\n");
    chat.save({ turns: before, draft: { text: both, images: [...draft.images, ...images] } });
  }
}

/** Asks the chat's models again. Of a pair, the other side stays if its model is still chosen. */
export async function regenerate(chat, pressedSide) {
  const before = chat.turns;
  const [old, chosen] = [answersOf(before.at(-1)), modelsOf(chat)];
  const stays = (side) => chosen[1] && side !== pressedSide && old[side]?.model === chosen[side];
  const replies = chosen.map((model, side) =>
    stays(side) ? { ...old[side], isOver: true } : newReply(chat.settings, model),
  );
  const turns = withNewVersion(before, before.length - 1, [asTurn(replies)]);
  chat.show({ turns, running: new AbortController(), problem: null });
  if (!(await receive(chat, old[0]))) return chat.show({ turns: before });
  const fresh = replies.filter((_, side) => !stays(side));
  const isRepeated = ({ digest }) => digest && fresh.some((reply) => reply.digest === digest);
  const isRedundant = old.every((each, side) => stays(side) || isRepeated(each) || !hasCome(each));
  if (isRedundant) replies[0].earlier.splice(old[0].earlier?.length ?? 0, 1);
  chat.save({ turns });
}

export function edit(chat, index) {
  const { text, images } = chat.turns[index];
  const displaced = chat.editing?.displaced ?? chat.draft;
  chat.save({ editing: { index, displaced }, draft: { text, images } });
}

export function cancelEdit(chat) {
  if (chat.editing) chat.save({ editing: null, draft: chat.editing.displaced });
}

export function takesImages(chat) {
  return !modelsOf(chat).every(readsOnlyText);
}

/** No model is loaded only to judge a file. */
export async function attach(chat, files) {
  const judge = modelsOf(chat).find((id) => !readsOnlyText(id) && cardOf(id)?.loaded !== false);
  const refusals = [];
  chat.show({ attaching: chat.attaching + files.length, problem: null });
  for (const file of files) {
    try {
      const [image, content] = await readImage(file);
      if (judge) await checkImage(judge, image, content, apiKey());
      keepImage(image, content);
      chat.save({ draft: { ...chat.draft, images: [...chat.draft.images, image] } });
    } catch (error) {
      refusals.push(sentence(`the file ${file.name} was not attached: ${error.message}`));
      const problem = { message: refusals.join(" ") };
      chat.show({ problem, unseenFailure: problem });
    }
    chat.show({ attaching: chat.attaching - 1 });
  }
}

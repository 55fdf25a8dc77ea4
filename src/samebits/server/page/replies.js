// Asking the models. The server keeps no state, so every request carries all turns.

import { isTooLong, streamChat } from "./api.js";
import { sentence } from "./dom.js";
import { contentOf } from "./images.js";
import { cardOf, models, nameOf, readsOnlyText, refreshModels } from "./models.js";
import { answersOf, hasCome, seenBy } from "./pairs.js";
import { schemaHint } from "./schemas.js";
import { apiKey, inPageWords, requestFields } from "./settings.js";

const SAVE_EVERY_MS = 1000;

export function newReply({ schema = "" }, model) {
  const warnings = [schemaHint(schema)].filter(Boolean);
  return { role: "assistant", model, text: "", reasoning: "", isJson: !!schema.trim(), warnings };
}

/**
 * Fills in the open replies of the chat's last turn, which may have `replaced` another, and tells
 * whether anything came. If nothing did, a failure is the chat's problem.
 */
export async function receive(chat, replaced) {
  const replies = answersOf(chat.turns.at(-1)).filter(({ isOver }) => !isOver);
  const errors = await Promise.all(replies.map((reply) => fill(chat, reply, replaced)));
  const [error, hasAnyCome] = [errors.find(Boolean), replies.some(hasCome)];
  chat.running = null;
  if (error) chat.unseenFailure = error;
  if (error && !hasAnyCome) {
    const named = (reply) => reply.error && `${nameOf(reply.model)}: ${sentence(reply.error)}`;
    const isShared = errors.every((each) => each?.message === error.message);
    const message = isShared ? error.message : replies.map(named).filter(Boolean).join(" ");
    chat.problem = { ...error, message };
  }
  return hasAnyCome;
}

/** Gives the error, if it failed. */
async function fill(chat, reply, replaced) {
  const { turns, running: { signal } } = chat;
  const answers = answersOf(turns.at(-1));
  const seen = (turn) => seenBy(reply.model, answers.indexOf(reply), turn);
  let [savedAt, failure] = [-Infinity, null];
  try {
    await refreshModels(signal);
    reply.model ??= models[0]?.id;
    const card = cardOf(reply.model);
    reply.context = card?.max_model_len;
    reply.isLoading = card?.loaded === false;
    dispatchEvent(new Event("tokens"));
    const history = turns.slice(0, -1).map(seen);
    reply.leftOut = leftOutAtFirst(reply, history, replaced && seen(replaced));
    for await (const chunk of streamWhatFits(chat.settings, history, reply, signal)) {
      take(reply, chunk);
      if (hasCome(reply) && performance.now() - savedAt > SAVE_EVERY_MS) {
        savedAt = performance.now();
        chat.save({ turns });
      }
      dispatchEvent(new Event("tokens"));
    }
  } catch (error) {
    if (!signal.aborted) [failure, reply.error] = [error, inPageWords(error.message)];
  }
  reply.isOver = true;
  reply.isRepeat = !!replaced && !!reply.digest && reply.digest === seen(replaced).digest;
  if (hasCome(reply) && !answers.every(({ isOver }) => isOver)) chat.save({ turns });
  dispatchEvent(new Event("tokens"));
  return failure;
}

/**
 * What a model's last answer went without stays out, so that the two share a cached prefix, unless
 * the context has another size by now.
 */
function leftOutAtFirst({ model, context }, history, replaced) {
  const last = replaced ?? history.at(-2);
  if (!last?.context || last.context !== context || last.model !== model) return 0;
  return replaced?.fillsContext ? withHalfMore(last.leftOut, history) : last.leftOut;
}

/** Leaves out the oldest turns until the server takes the rest. `reply.leftOut` counts them. */
async function* streamWhatFits(settings, history, reply, signal) {
  const system = settings.system?.trim() ? [{ role: "system", text: settings.system }] : [];
  for (;;) {
    const { model, leftOut } = reply;
    let kept = history.slice(leftOut);
    reply.borrowed = kept.filter((turn) => turn.model && turn.model !== model).length;
    if (readsOnlyText(model)) {
      if (kept.at(-1).images.length) throw new Error("this model reads only text, not images");
      reply.unseenImages = kept.flatMap(({ images = [] }) => images).length;
      kept = kept.map((turn) => ({ ...turn, images: [] }));
    }
    const request = { ...requestFields(settings), model, turns: [...system, ...kept] };
    try {
      return yield* streamChat(request, contentOf, apiKey(), signal);
    } catch (error) {
      const more = withHalfMore(leftOut, history);
      if (!isTooLong(error) || more === leftOut) throw error;
      reply.leftOut = more;
    }
  }
}

/** Half of the history makes room for several more turns. The last question always stays. */
function withHalfMore(leftOut, history) {
  const exchanges = (history.length - 1 - leftOut) / 2;
  return leftOut + 2 * Math.ceil(exchanges / 2);
}

function take(reply, { choices: [choice], usage, seed, date, timing }) {
  reply.isLoading = false;
  reply.date ??= date;
  reply.text += choice?.delta.content ?? "";
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  for (const warning of choice?.warnings ?? []) reply.warnings.push(inPageWords(warning));
  if (choice?.finish_reason) {
    Object.assign(reply, { digest: choice.digest, finishReason: choice.finish_reason, seed });
  }
  if (usage) {
    const fillsContext = reply.finishReason === "length" && usage.total_tokens >= reply.context;
    Object.assign(reply, { usage, timing, fillsContext });
  }
}

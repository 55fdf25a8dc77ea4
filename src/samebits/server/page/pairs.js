// Two answers side by side are one turn: the first, which holds the second as `beside`.

export function answersOf(turn) {
  return turn.beside ? [turn, turn.beside] : [turn];
}

export function asTurn([first, beside]) {
  return Object.assign(first, { beside });
}

export function hasCome({ text, reasoning, digest }) {
  return !!(text || reasoning || digest);
}

/** What a model gets of a turn: its own answer, or else the first. `side` decides between twins. */
export function seenBy(model, side, turn) {
  const answers = answersOf(turn).filter(hasCome);
  const own = answers.filter((answer) => answer.model === model);
  return own[side] ?? own[0] ?? answers[0] ?? turn;
}

// Editing or regenerating discards nothing. A version is a turn with all that follow it, and the
// turn that is shown holds the other versions, as `earlier` and `later`.

export function withNewVersion(turns, index, version) {
  const versions = versionsAt(turns, index);
  return showing(turns, index, [...versions, version], versions.length);
}

export function withVersion(turns, index, number) {
  return showing(turns, index, versionsAt(turns, index), number);
}

function versionsAt(turns, index) {
  if (index >= turns.length) return [];
  const { earlier = [], later = [], ...turn } = turns[index];
  return [...earlier, [turn, ...turns.slice(index + 1)], ...later];
}

function showing(turns, index, versions, number) {
  const [turn, ...rest] = versions[number];
  Object.assign(turn, { earlier: versions.slice(0, number), later: versions.slice(number + 1) });
  return [...turns.slice(0, index), turn, ...rest];
}

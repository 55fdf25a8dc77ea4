"""Which columns a job's records make, and what they are called."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from samebits.jobs.inputs.entry import column_key
from samebits.jobs.results.records import POOLED_FIELDS
from samebits.util.validation import Json

_BEFORE = ("id", "choice")
_AFTER = (
    *("text", "reasoning", "tool_calls", "finish_reason", "stop_reason", "error", "error_code"),
    *("status_code", "prompt_tokens", "completion_tokens", "seed", "digest", "fingerprint"),
    *("model", "warnings", "image_hashes", "logprobs", "prompt_logprobs", "adapter_hash"),
    "validated_by",
)
OWN_NAMES = frozenset({*_BEFORE, *_AFTER})
"""Never given to another column, even in a table that lacks them, so a reader can rely on them."""
_OF_A_CHOICE = ("probs", "reasoning", "tool_calls", "stop_reason", "logprobs")  # absent if empty
_COUNTS = ("prompt_tokens", "completion_tokens")
_GROUPS = ("input", "parsed", "probs")
_MAX_COLUMNS = 1000  # of a group; free-form objects can have new keys in every row
_MAX_DEPTH = 8

Place = tuple[str, ...]  # a record's own field, or a group and a path into it


class Columns:
    """Reads the records once, and keeps only what each column is."""

    def __init__(self, records: Iterable[Json], schema_fields: Iterable[str] = ()) -> None:
        self._whole: set[str] = set()  # groups with too many columns, which get one of JSON
        found: dict[str, dict[Place, set[str]]] = defaultdict(dict)
        for record in records:
            for row in self._rows(record):
                for place, value in row.items():
                    found[place[0]].setdefault(place, set()).add(_kind(value, place))
            for group in _GROUPS:
                if len(found[group]) > _MAX_COLUMNS:
                    self._whole.add(group)
                    found[group] = {(group,): {"text"}}
        fields = [] if "parsed" in self._whole else list(schema_fields)
        found["parsed"] = _in_schema_order(found["parsed"], fields)
        order = dict.fromkeys(
            [*_BEFORE, "input", "parsed", "text", *POOLED_FIELDS.values(), "probs", *_AFTER, *found]
        )
        kinds = {place: kinds for name in order for place, kinds in found[name].items()}
        self._places = list(kinds)
        self.names = _names(self._places)
        self.kinds = [each - {"null"} for each in kinds.values()]

    def rows(self, record: Json) -> Iterator[list[Any]]:
        """One for each choice."""
        return ([row.get(place) for place in self._places] for row in self._rows(record))

    def _rows(self, record: Json) -> Iterator[dict[Place, Any]]:
        shared = dict(record)
        choices, usage = shared.pop("choices", None), shared.pop("usage", None) or {}
        shared.pop("request", None)
        error = shared["error"] or {}
        shared |= {"error": error.get("message"), "error_code": error.get("code")}
        for name in _OF_A_CHOICE if choices else ():
            shared.pop(name, None)
        for index, choice in enumerate(choices or [{}]):
            fields = shared | choice | {"choice": index} if choices else shared
            fields.pop("index", None)
            for name in _COUNTS if "text" in fields else _COUNTS[:1]:
                fields[name] = None if index else usage.get(name)  # once, so that sums are right
            row: dict[Place, Any] = {}
            for name, value in fields.items():
                if name not in _GROUPS or name in self._whole:
                    row[name,] = value
                elif value not in (None, {}):
                    row.update(flatten(value, (name,), 1 if name == "input" else _MAX_DEPTH))
            yield row


def flatten(value: Any, place: Place = (), depth: int = _MAX_DEPTH) -> Iterator[tuple[Place, Any]]:
    """Objects are opened, and lists are not."""
    if isinstance(value, Mapping) and value and depth:
        for key, item in value.items():
            yield from flatten(item, (*place, key), depth - 1)
    else:
        yield place, value


def _kind(value: object, place: Place) -> str:
    match value:
        case list() if place == ("embedding",):
            return "vector"
        case None:
            return "null"
        case bool():
            return "bool"
        case float():
            return "float"
        case int() if abs(value) <= 2**53:  # a float can hold it
            return "negative" if value < 0 else "count"
        case int() if -(2**63) <= value < 2**64:
            return "wide negative" if value < 0 else "wide" if value < 2**63 else "unsigned"
    return "text"


def _in_schema_order(found: dict[Place, set[str]], fields: list[str]) -> dict[Place, set[str]]:
    """A field that no row has still gets a column, and an object that is at times null does not."""
    opened = {place[:length] for place in found for length in range(len(place))}
    kinds = {("parsed", name): set[str]() for name in fields} | found
    rank = {name: place for place, name in enumerate(fields)}
    places = sorted(kinds, key=lambda place: rank.get("".join(place[1:2]), len(rank)))
    return {p: kinds[p] for p in places if p not in opened or kinds[p] - {"null"}}


def _names(places: list[Place]) -> list[str]:
    """Where names clash, each takes its group's in front: `input.label` and `parsed.label`."""
    short = [".".join(place if place[0] == "probs" else place[1:] or place) for place in places]
    uses = Counter(map(column_key, short))
    names: dict[str, str] = {}
    for place, name in zip(places, short, strict=True):
        key = column_key(name)
        if len(place) > 1 and (uses[key] > 1 or key in OWN_NAMES or not key):
            name = ".".join(place)
        unique, number = name, 1
        while column_key(unique) in names:
            number += 1
            unique = f"{name} ({number})"
        names[column_key(unique)] = unique
    return list(names.values())

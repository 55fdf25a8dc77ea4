"""How two results for one row differ, in the words that `diff` and `replay` share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from pydantic import BaseModel, TypeAdapter

from samebits.comparison.difference import Kind, compare, excerpt, first_difference, largest_gap
from samebits.comparison.replies import Reply, Token, TokenKey
from samebits.comparison.responses import read_tokens
from samebits.jobs.diff.results import Choice, Result
from samebits.jobs.inputs.entry import column_key
from samebits.jobs.results.openai_lines import json_object
from samebits.jobs.results.table.cells import as_read, as_text
from samebits.jobs.results.table.columns import flatten
from samebits.util.validation import brief

_LABEL_CHARACTERS, _LABEL_WORDS = 40, 3


class Verdict(Enum):
    SAME_BITS = "same bits"
    SAME_TEXT = "same text, bits unknown"
    OTHER_BITS = "same text, other bits"
    OTHER_ANSWER = "another answer"
    FAILED_A = "failed only in A"
    FAILED_B = "failed only in B"
    FAILED_BOTH = "failed in both"
    ONLY_A = "only in A"
    ONLY_B = "only in B"
    REPEATED = "repeated id"
    UNREADABLE = "unreadable"

    @property
    def is_same_text(self) -> bool:
        """Such rows are listed last, after those whose answers changed."""
        return self in (Verdict.SAME_BITS, Verdict.SAME_TEXT, Verdict.OTHER_BITS)


@dataclass(frozen=True)
class Label:
    name: str
    before: str
    now: str

    @property
    def is_short(self) -> bool:
        return _is_short(self.before) and _is_short(self.now)


@dataclass(frozen=True)
class Change:
    verdict: Verdict
    facts: Sequence[str] = ()
    differs: bool = True
    token: int | None = None  # the first that differs, from 1
    gap: float | None = None  # the largest in a log-probability, up to and including that token
    labels: Sequence[Label] = ()
    causes: Sequence[str] = ()  # what else differs between the two rows
    choice: int = 0  # the one that the facts are about
    texts: tuple[str, str] = field(default=("", ""), repr=False)

    @property
    def words(self) -> list[str]:
        short = (label for label in self.labels if label.is_short)
        labels = [f"{each.name} was {each.before!r} and is {each.now!r}" for each in short]
        return [*self.facts, *labels, *(f"the {cause} differs" for cause in self.causes)]

    def __str__(self) -> str:
        words, at = self.words, first_difference(*self.texts)
        lines = ["; ".join([self.verdict.value, *words])]
        if at is not None and not any(label.is_short for label in self.labels):
            before, now = (excerpt(text, at) for text in self.texts)
            lines += [f"    was {before}", f"    is  {now}"]
        return "\n".join(lines)


class _Scored(BaseModel):
    token_id: int
    logprob: float | None  # JSON has no minus infinity
    decoded_token: str


_SCORES = TypeAdapter(list[list[_Scored]])


def compare_results(a: Result, b: Result, same_tokenizer: bool = True) -> Change:
    if not (a.error or b.error):
        change = _compare_answers(a, b, same_tokenizer)
    elif not (change := _failure(a, b)).differs and a.digest and b.digest:  # both were cut off
        kept = _compare_answers(a, b, same_tokenizer)
        change = kept if kept.differs else change
    return replace(change, causes=list(_causes(a, b))) if change.differs else change


def _compare_answers(a: Result, b: Result, same_tokenizer: bool) -> Change:
    """Of several choices, the first that differs most stands for the row."""
    if len(a.answers) != len(b.answers):
        counts = f"the number of choices was {len(a.answers)} and is {len(b.answers)}"
        return Change(Verdict.OTHER_ANSWER, [counts])
    pairs = zip(a.answers, b.answers, strict=True)
    changes = [_compare_choices(*pair, same_tokenizer) for pair in pairs]
    change = max(changes, key=lambda each: list(Verdict).index(each.verdict))
    if len(changes) > 1 and change.differs:
        index = changes.index(change)
        return replace(change, facts=[f"in choice {index}", *change.facts], choice=index)
    return change


def _failure(a: Result, b: Result) -> Change:
    if a.error and b.error:
        codes = f"the error was {a.error.code!r} and is {b.error.code!r}"
        differs = a.error.code != b.error.code
        return Change(Verdict.FAILED_BOTH, [codes] * differs, differs)
    error = a.error or b.error
    assert error is not None
    return Change(Verdict.FAILED_A if a.error else Verdict.FAILED_B, [brief(error.message)])


def _compare_choices(a: Choice, b: Choice, same_tokenizer: bool) -> Change:
    texts = (a.whole_text, b.whole_text)
    same_text = texts[0] == texts[1]
    if a.values and b.values:
        if len(a.values) != len(b.values):
            return Change(
                Verdict.OTHER_ANSWER, [f"it had {len(a.values)} values and has {len(b.values)}"]
            )
        if a.values != b.values:
            gap = largest_gap(a.values, b.values)
            return Change(Verdict.OTHER_BITS, [f"values differ by up to {gap:.3g}"])
    is_same = a.values == b.values if a.values else a.digest and a.digest == b.digest
    if is_same and as_read(texts[0]) == as_read(texts[1]):
        return Change(Verdict.SAME_BITS, differs=False)
    by_id = same_tokenizer and isinstance(a.logprobs, list) and isinstance(b.logprobs, list)
    tokens = [_tokens(choice, by_id) for choice in (a, b)]
    found = compare(Reply(texts[0], tokens[0]), Reply(texts[1], tokens[1]), greedy=False)
    fork, facts = found.token, []
    if fork is not None and same_text and fork == min(len(each or ()) for each in tokens):
        fork = None  # some engines do not list the end token
    if fork is not None:
        picks = [repr(t[fork].text) if t and fork < len(t) else "the end" for t in tokens]
        facts.append(f"token {fork + 1} was {picks[0]} and is {picks[1]}")
    elif (at := first_difference(*texts)) is not None:
        facts.append(f"from character {at + 1}")
    if found.gap:
        facts.append(f"log-probability gap {found.gap:.3g}")
    elif found.kind is Kind.SAMPLING:
        facts.append("the log-probabilities are equal, so the sampling differs")
    if a.finish_reason and b.finish_reason and a.finish_reason != b.finish_reason:
        facts.append(f"finish_reason was {a.finish_reason!r} and is {b.finish_reason!r}")
    if a.digest and a.digest == b.digest:
        facts.append("the digest is the same, so only the stored text was changed")
    elif a.digest and b.digest and not facts:
        facts.append("the digest differs")
    if not facts:
        return Change(Verdict.SAME_TEXT if found.gap is None else Verdict.SAME_BITS, differs=False)
    return Change(
        Verdict.OTHER_BITS if same_text else Verdict.OTHER_ANSWER,
        facts,
        token=None if fork is None else fork + 1,
        gap=found.gap,
        labels=list(_labels(a, b)),
        texts=texts,
    )


def _tokens(choice: Choice, by_id: bool) -> list[Token] | None:
    """Ids are exact, but only spellings can be compared between formats and tokenizers."""
    if not isinstance(choice.logprobs, list):
        tokens = read_tokens(choice.logprobs or {}, choice.whole_text)
        return [_respelled(token) for token in tokens] if tokens else None
    tokens = []
    for listed in filter(None, _SCORES.validate_python(choice.logprobs)):
        logprobs: dict[TokenKey, float] = {}
        for each in listed:
            key = each.token_id if by_id else each.decoded_token.encode(errors="replace")
            logprobs.setdefault(key, float("-inf") if each.logprob is None else each.logprob)
        tokens.append(Token(next(iter(logprobs)), listed[0].decoded_token, logprobs))
    return tokens


def _respelled(token: Token) -> Token:
    """With part of a character as the replacement mark, which is all that a record has of it."""
    logprobs: dict[TokenKey, float] = {}
    for key, value in token.logprobs.items():
        spelling = key.decode(errors="replace").encode() if isinstance(key, bytes) else key
        logprobs.setdefault(spelling, value)
    return Token(next(iter(logprobs)), token.text, logprobs)


def _labels(a: Choice, b: Choice) -> Iterator[Label]:
    """The changed fields of two JSON objects, or two answers of a few words. Of answers that were
    cut off, only single words count, such as the letter that `max_tokens=1` leaves."""
    texts = [(choice.text or "").strip() for choice in (a, b)]
    is_cut = "length" in (a.finish_reason, b.finish_reason)
    objects = list(map(json_object, texts))
    if None not in objects:
        before, now = ({".".join(p): as_text(v) for p, v in flatten(o) if p} for o in objects)
        for name in before | now:
            if before.get(name) != now.get(name):
                yield Label(name, before.get(name, "(absent)"), now.get(name, "(absent)"))
    elif texts[0] != texts[1] and (not is_cut or all(map(str.isalnum, texts))):
        label = Label("the answer", *texts)
        if label.is_short:
            yield label


def _is_short(text: str) -> bool:
    return len(text) <= _LABEL_CHARACTERS and len(text.split()) <= _LABEL_WORDS


def _causes(a: Result, b: Result) -> Iterator[str]:
    """Only what both rows state can differ."""
    lengths = [result.usage and result.usage.prompt_tokens for result in (a, b)]
    adapters = [result.adapter_hash or ("none" if result.digest else None) for result in (a, b)]
    stated = {
        "adapter": tuple(adapters),
        "seed": (a.seed, b.seed),
        "prompt's length": tuple(lengths),
        "image": (a.image_hashes, b.image_hashes),
    }
    yield from (name for name, (x, y) in stated.items() if None not in (x, y) and x != y)
    now = b.input or {}
    respelled = {column_key(name): value for name, value in now.items()}
    for name, value in (a.input or {}).items():
        other = now.get(name, respelled.get(column_key(name), value))
        if as_read(as_text(value)) != as_read(as_text(other)):
            yield f"input's {name!r}"

"""llguidance behind the engine's `Grammar` and `Matcher` protocols."""

import functools
import itertools
import json
import math
import re
import threading
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from samebits.errors import CheckpointError, GenerationError, InvalidRequestError
from samebits.prompts.tokenizer import Tokenizer
from samebits.structured.forms import Form
from samebits.util.arrays import IntArray
from samebits.util.validation import Json, field_error

_CACHED_GRAMMARS = 128
_LONGEST_FORCED_TEXT = 4096
_STACK_BYTES = 64 << 20
# These count work, never time. A row takes about four items for each optional property.
_LIMITS = LLParserLimits(max_items_in_row=25_000, step_max_items=200_000, verbose_errors=False)
_BYTE_TOKENIZER = LLTokenizer("byte")
_stack_size_lock = threading.Lock()


class Compiler:
    """Thread-safe. Compiling releases the GIL, so running requests carry on."""

    def __init__(self, tokenizer: Tokenizer, head_width: int, end_tokens: Collection[int]) -> None:
        if not end_tokens:
            raise InvalidRequestError(
                "this model names no end token, so a constrained answer could never end",
                param="structured_outputs",
            )
        try:
            self._tokenizer = LLTokenizer(
                tokenizer.definition, max(head_width, tokenizer.size), sorted(end_tokens)
            )
        except ValueError as error:
            raise CheckpointError(f"llguidance cannot use this tokenizer: {error}") from None
        is_special = self._tokenizer.is_special_token
        self._own_tokenizer = tokenizer
        self._head_width = head_width
        self._textual_ends = [token for token in end_tokens if not is_special(token)]
        controls = (tokenizer.decode([t]) for t in range(tokenizer.size) if is_special(t))
        self._misread = re.compile("|".join(map(re.escape, ["▁", *filter(None, controls)])))
        self._cached = functools.lru_cache(_CACHED_GRAMMARS)(
            functools.partial(_first_state, self._tokenizer)
        )

    def compile(self, rules: str, parts: Mapping[str, Form], param: str) -> "CompiledGrammar":
        """`rules` is Lark, and refers to each of `parts` as `@name`."""
        sources = {name: form.source for name, form in parts.items()}
        may_force = all(self._may_force(form.literals) for form in parts.values())
        for form in parts.values():
            form.check(self._cached_fault)
        first_state = self._cached(_definition(rules, sources, may_force))
        if not first_state.is_error():
            return CompiledGrammar(first_state, self._head_width, self._textual_ends)
        for form in parts.values():
            if fault := self._cached_fault(form.source):
                raise form.refusal(fault, fault_in_any_model)
        raise field_error(param, f"cannot be compiled together: {_reason(first_state)}")

    def has_token(self, text: str) -> bool:
        """Whether Lark rules can name this control token."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        is_control = len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0])
        return is_control and tokens[0] < self._head_width

    def control_token(self, text: str) -> str | None:
        """How Lark rules name it by its id, if the text is one. This also serves `[ARGS]`."""
        token = self._own_tokenizer.single_token(text)
        if (
            token is None
            or token >= self._head_width
            or not self._tokenizer.is_special_token(token)
        ):
            return None
        return f"<[{token}]>"

    def _may_force(self, literals: Sequence[str] | None) -> bool:
        """Whether llguidance may narrow the mask to the usual tokens for text that must come next.

        That helps the model and gives drafts. But it tokenises all such text on every step, however
        long, and as a prompt would be: normalised, and with control tokens recognised.
        """
        return literals is not None and all(
            _stays_short(text)
            and unicodedata.is_normalized("NFKC", text)
            and not self._misread.search(text.replace("\\", ""))
            for text in literals
        )

    def _cached_fault(self, source: Json) -> str:
        return _reason(self._cached(_alone(source)))


def fault_in_any_model(source: Json) -> str:
    return _reason(_first_state(_BYTE_TOKENIZER, _alone(source)))


@dataclass(frozen=True)
class CompiledGrammar:
    first_state: LLMatcher  # never advanced
    head_width: int  # the model's head may be wider than the tokenizer, or narrower
    textual_ends: list[int]  # end tokens that llguidance would also allow as text

    def start(self) -> "_Matcher":
        return _Matcher(self)


class _Matcher:
    def __init__(self, grammar: CompiledGrammar) -> None:
        # A deep copy shares no tables, so whether a step stays within llguidance's limits cannot
        # depend on what other requests have explored.
        self._state = grammar.first_state.deep_copy()
        self._width, self._textual_ends = grammar.head_width, grammar.textual_ends
        self._forced: list[int] | None = None

    def allowed(self) -> IntArray:
        self.forced()  # llguidance sees the same calls whether or not the engine drafts
        words = np.frombuffer(self._state.compute_bitmask(), "<u4")
        self._check()
        whole, rest = divmod(self._width, 32)
        mask = words[: whole + bool(rest)].copy()
        if rest:
            mask[whole] &= (1 << rest) - 1
        if self._textual_ends and not self._state.is_accepting():
            for token in self._textual_ends:
                mask[token // 32] &= ~np.uint32(1 << token % 32)
        return mask.view(np.int32)

    def advance(self, token: int) -> None:
        self._forced = None
        self._state.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        if self._forced is None:
            tokens = self._state.compute_ff_tokens()
            self._forced = list(itertools.takewhile(lambda t: t < self._width, tokens))
        return self._forced

    def _check(self) -> None:
        if self._state.is_error():
            raise GenerationError(f"the grammar cannot go on: {_reason(self._state)}")


def _stays_short(text: str) -> bool:
    """Even if it is a regex in which all counted repeats are nested."""
    repeats = (int(count) or 1 for count in re.findall(r"\{\s*(\d{1,12})", text))
    limit = _LONGEST_FORCED_TEXT
    return len(text) <= limit and len(text) * math.prod(repeats) <= limit


def _definition(rules: str, sources: Mapping[str, Json], may_force: bool) -> str:
    top = {"lark_grammar": f"%llguidance {json.dumps({'no_forcing': not may_force})}\n{rules}"}
    named = [{"name": name, **source} for name, source in sources.items()]
    return json.dumps({"grammars": [top, *named]}, ensure_ascii=False)


def _alone(source: Json) -> str:
    return _definition("start: @part", {"part": source}, may_force=False)


def _first_state(tokenizer: LLTokenizer, definition: str) -> LLMatcher:
    """On a deep stack: llguidance recurses along references, and an overflow ends the process."""
    outcome: Future[LLMatcher] = Future()

    def build() -> None:
        try:
            state = LLMatcher(tokenizer, definition, log_level=0, limits=_LIMITS)
            state.compute_bitmask()  # fails if no text can match
            outcome.set_result(state)
        except BaseException as error:  # a Rust panic is not an Exception
            outcome.set_exception(error)

    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=build, name="samebits-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _reason(state: LLMatcher) -> str:
    """The matcher's error on one line, or nothing."""
    text = state.get_error().replace("<non-verbose/>", "").partition("while processing")[0]
    text = " ".join(text.replace("NoExtensionBias", "no text can match").split())
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"

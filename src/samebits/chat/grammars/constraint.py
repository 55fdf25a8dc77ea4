"""A constraint's two ends: the grammar that goes into the engine, and the reading of its answer.

The engine knows nothing of the second. A request without a constraint passes by all of this.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from samebits.chat.grammars.labels import LabelAnswer, LabelGrammar
from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.chat.thinking.base import Thinking
from samebits.engine.requests.request import Grammar, Request
from samebits.engine.requests.ticket import Listener
from samebits.errors import GenerationError
from samebits.outputs import CompletionOutput, RequestOutput
from samebits.params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from samebits.chat.grammars.compiler import Compiler


class Constraint(Protocol):
    needs_special_tokens: bool  # in the text, for `read`

    def compile(self, compiler: Compiler, salt: bytes) -> Grammar: ...

    def watch(self, listener: Listener) -> Listener:
        """A listener that hands on events whose text joins to the text that `read` leaves."""

    def read(self, output: CompletionOutput, is_whole: bool) -> CompletionOutput:
        """`is_whole` says that the grammar ended the answer, and no limit or stop did."""

    def fault(self, output: CompletionOutput) -> str | None:
        """Why a whole answer, as `read` left it, is not valid."""

    def doubts(self, output: CompletionOutput) -> list[str]:
        """What is amiss in an answer that counts as valid."""


class StructuredAnswer:
    needs_special_tokens = False

    def __init__(self, structured: StructuredOutputsParams, salt: str | None) -> None:
        from samebits.chat.grammars.forms import answer_form

        self.form, self.choices = answer_form(structured, salt), structured.choice

    @classmethod
    def asked_by(cls, params: SamplingParams | None) -> StructuredAnswer | None:
        structured = params and replace(params).structured_outputs  # `replace` checks it afresh
        return cls(structured, params.cache_salt) if params and structured else None

    def compile(self, compiler: Compiler, salt: bytes) -> Grammar:
        return compiler.compile("start: @answer", {"answer": self.form}, "structured_outputs", salt)

    def watch(self, listener: Listener) -> Listener:
        return listener

    def read(self, output: CompletionOutput, is_whole: bool) -> CompletionOutput:
        if is_whole:
            with contextlib.suppress(Exception):  # a Pydantic validator can raise anything
                return replace(output, parsed=self.form.parse(output.text))
        return output

    def fault(self, output: CompletionOutput) -> str | None:
        try:
            if output.parsed is None:  # which is also the value of a valid null
                self.form.parse(output.text)
        except Exception as error:
            return f"the answer does not fit its schema: {error}"
        return None

    def doubts(self, output: CompletionOutput) -> list[str]:
        return []


@dataclass(frozen=True, kw_only=True)
class ChatRequest(Request):
    thinking: Thinking | None = None
    warnings: Sequence[str] = ()
    if_it_thinks: Sequence[str] = ()  # more of them

    def prelude(self) -> Callable[[int], bool]:
        return self.thinking.prelude() if self.thinking else super().prelude()

    def watch(self, listener: Listener) -> Listener:
        hides_special = self.sampling.skip_special_tokens
        return self.thinking.watch(listener, hides_special) if self.thinking else listener

    def read(self, result: RequestOutput) -> RequestOutput:
        outputs, hides_special = result.outputs, self.sampling.skip_special_tokens
        if self.thinking:
            outputs = [self.thinking.read(output, hides_special) for output in outputs]
        more = self.if_it_thinks if any(output.reasoning for output in outputs) else ()
        return replace(result, outputs=outputs, warnings=[*self.warnings, *more])


@dataclass(frozen=True, kw_only=True)
class ConstrainedRequest(ChatRequest):
    """The constraint sees only the answer. A raw prompt has no thinking."""

    constraint: Constraint
    grammar_ends: Collection[int]  # the tokens that the grammar allows only after a whole answer

    def watch(self, listener: Listener) -> Listener:
        return super().watch(self.constraint.watch(listener))

    def read(self, result: RequestOutput) -> RequestOutput:
        result = super().read(result)
        outputs = [self.constraint.read(one, self.is_whole(one)) for one in result.outputs]
        # These quote the answer, so they go to the caller and never to a log.
        faults = [self.constraint.fault(one) for one in outputs if self.is_whole(one)]
        doubts = [doubt for one in outputs for doubt in self.constraint.doubts(one)]
        warnings = dict.fromkeys([*result.warnings, *filter(None, faults), *doubts])
        return replace(result, outputs=outputs, warnings=list(warnings))

    def is_whole(self, output: CompletionOutput) -> bool:
        return any(token in self.grammar_ends for token in output.token_ids[-1:])


def check_answer(request: Request, output: CompletionOutput) -> None:
    """For front ends whose results have no `parsed`, and would pass a bad answer off as good."""
    if not isinstance(request, ConstrainedRequest) or not request.is_whole(output):
        return
    if fault := request.constraint.fault(output):
        raise GenerationError(fault, code="invalid_answer")


class Constrainer:
    """One model's compiler, which is built when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, head_width: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._head_width = head_width
        self._end_tokens = end_tokens
        self._compiler: Compiler | None = None
        self._lock = threading.Lock()

    def compiler(self) -> Compiler:
        """The first call indexes the vocabulary, and holds the GIL for up to a second."""
        from samebits.chat.grammars.compiler import Compiler

        with self._lock:
            if self._compiler is None:
                self._compiler = Compiler(self._tokenizer, self._head_width, self._end_tokens)
            return self._compiler

    def constrain(self, request: Request, constraint: Constraint | None) -> Request:
        if constraint is None:
            return request
        if isinstance(constraint, StructuredAnswer) and constraint.choices:
            constraint = LabelAnswer(constraint.choices)
        grammar = constraint.compile(self.compiler(), request.salt)
        if isinstance(grammar, LabelGrammar):
            request = replace(request, labels=grammar.labels)
        if isinstance(request, ChatRequest) and request.thinking:
            grammar = request.thinking.before(grammar, self._head_width, self._end_tokens)
        sampling = replace(request.sampling, min_tokens=0)  # which only the checkpoint can have set
        if constraint.needs_special_tokens:
            sampling = replace(sampling, skip_special_tokens=False)
        kept = vars(replace(request, sampling=sampling, grammar=grammar))
        return ConstrainedRequest(**kept, constraint=constraint, grammar_ends=self._end_tokens)


def listener_for(request: Request, listener: Listener | None) -> Listener | None:
    if listener is not None and isinstance(request, ChatRequest):
        return request.watch(listener)
    return listener

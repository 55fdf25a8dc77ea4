"""A constraint's two ends: the grammar that goes into the engine, and the reading of its answer.

The engine knows nothing of the second. A request without a constraint passes by all of this.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from samebits.engine.request import Grammar, Request
from samebits.engine.ticket import Listener
from samebits.errors import GenerationError
from samebits.outputs import CompletionOutput, RequestOutput
from samebits.params import SamplingParams, StructuredOutputsParams
from samebits.prompts.tokenizer import Tokenizer

if TYPE_CHECKING:
    from samebits.structured.compiler import Compiler

_log = logging.getLogger("samebits")


class Constraint(Protocol):
    def compile(self, compiler: Compiler) -> Grammar: ...

    def watch(self, listener: Listener) -> Listener:
        """A listener that hands on events whose text joins to the text that `read` leaves."""

    def read(self, output: CompletionOutput, is_whole: bool) -> CompletionOutput:
        """`is_whole` says that the grammar ended the answer, and no limit or stop did."""

    def fault(self, output: CompletionOutput) -> str | None:
        """Why a whole answer, as `read` left it, is not valid."""


class StructuredAnswer:
    def __init__(self, structured: StructuredOutputsParams) -> None:
        from samebits.structured.forms import answer_form

        self.form = answer_form(structured)

    @classmethod
    def asked_by(cls, params: SamplingParams | None) -> StructuredAnswer | None:
        structured = params and replace(params).structured_outputs  # `replace` checks it afresh
        return cls(structured) if structured else None

    def compile(self, compiler: Compiler) -> Grammar:
        return compiler.compile("start: @answer", {"answer": self.form}, "structured_outputs")

    def watch(self, listener: Listener) -> Listener:
        return listener

    def read(self, output: CompletionOutput, is_whole: bool) -> CompletionOutput:
        if not is_whole:
            return output
        try:
            return replace(output, parsed=self.form.parse(output.text))
        except Exception as error:  # a Pydantic model's own validators can raise anything
            _log.warning("an answer did not validate, so it has no parsed value: %s", error)
            return output

    def fault(self, output: CompletionOutput) -> str | None:
        try:
            if output.parsed is None:  # which is also the value of a valid null
                self.form.parse(output.text)
        except Exception as error:
            return f"the answer does not fit its schema: {error}"
        return None


@dataclass(frozen=True, kw_only=True)
class ConstrainedRequest(Request):
    constraint: Constraint
    grammar_ends: Collection[int]  # the tokens that the grammar allows only after a whole answer

    def read(self, result: RequestOutput) -> RequestOutput:
        outputs = [self.constraint.read(one, self.is_whole(one)) for one in result.outputs]
        return replace(result, outputs=outputs)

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
        from samebits.structured.compiler import Compiler

        with self._lock:
            if self._compiler is None:
                self._compiler = Compiler(self._tokenizer, self._head_width, self._end_tokens)
            return self._compiler

    def constrain(self, request: Request, constraint: Constraint | None) -> Request:
        if constraint is None:
            return request
        return ConstrainedRequest(
            request.prompt,
            replace(request.sampling, min_tokens=0),  # which can only be the checkpoint's default
            constraint.compile(self.compiler()),
            constraint=constraint,
            grammar_ends=self._end_tokens,
        )


def listener_for(request: Request, listener: Listener | None) -> Listener | None:
    if listener is not None and isinstance(request, ConstrainedRequest):
        return request.constraint.watch(listener)
    return listener

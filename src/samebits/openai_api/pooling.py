"""The routes that embed, rerank, score and classify."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from samebits.checkpoint.pipeline import Task
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.openai_api.bodies import Body
from samebits.openai_api.openai_tokens import as_meant
from samebits.openai_api.request_limits import RequestLimits
from samebits.params import PoolingParams
from samebits.runtime.pooling import Plan, Result
from samebits.runtime.variant import Variant
from samebits.util.validation import Json, brief, field_error

EMBEDDINGS_URL = "/v1/embeddings"
MOST_INPUTS = 2048  # as at OpenAI
_BYTES_PER_INPUT, _BYTES_PER_TOKEN, _BYTES_PER_VALUE = 4000, 60, 100


class PoolingBody(Body):
    task: ClassVar[Task]
    rows_field: ClassVar[str] = "input"

    cache_salt: str | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    prefix: str | None = None
    truncate_prompt_tokens: int | None = None

    def rows(self) -> Sequence[Sequence[object]]:
        raise NotImplementedError

    def answer(self, results: Sequence[Result]) -> Json:
        """The response's own fields."""
        return {
            "data": [
                self.item(result) | _about(result, index) for index, result in enumerate(results)
            ]
        }

    def item(self, result: Result) -> Json:
        raise NotImplementedError


class EmbeddingBody(PoolingBody):
    task = "embed"

    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None

    def rows(self) -> Sequence[Sequence[object]]:
        return [[text] for text in _several("input", self.input)]

    def item(self, result: Result) -> Json:
        vector = result.outputs.embedding
        if self.encoding_format == "base64":
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        return {"object": "embedding", "embedding": vector}


class ClassifyBody(PoolingBody):
    task = "classify"

    input: str | list[Any]

    def rows(self) -> Sequence[Sequence[object]]:
        return [[text] for text in _several("input", self.input)]

    def item(self, result: Result) -> Json:
        output = result.outputs
        return {"label": output.label, "probs": output.probs, "num_classes": len(output.probs)}


class ScoreBody(PoolingBody):
    task, rows_field = "score", "text_2"

    text_1: str | list[Any]
    text_2: str | list[Any]
    encoding_format: Literal["float"] = "float"

    def rows(self) -> Sequence[Sequence[object]]:
        firsts, seconds = _several("text_1", self.text_1), _several("text_2", self.text_2)
        if len(firsts) not in (1, len(seconds)):
            raise field_error("text_1", f"must be one text, or {len(seconds)} like text_2")
        return list(zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True))

    def item(self, result: Result) -> Json:
        return {"object": "score", "score": result.outputs.score}


class RerankBody(PoolingBody):
    task, rows_field = "score", "documents"

    query: str
    documents: list[str | dict[Literal["text"], str]]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True

    def rows(self) -> Sequence[Sequence[object]]:
        texts = (each if isinstance(each, str) else each.get("text") for each in self.documents)
        return [[self.query, text] for text in texts]

    def answer(self, results: Sequence[Result]) -> Json:
        """Best first. Ties go to the earlier document."""
        ranked: list[Json] = [
            {"relevance_score": result.outputs.score, **_about(result, index)}
            | ({"document": {"text": text}} if self.return_documents else {})
            for index, (result, (_, text)) in enumerate(zip(results, self.rows(), strict=True))
        ]
        ranked.sort(key=lambda each: -each["relevance_score"])
        return {"results": ranked[: self.top_n or None]}


@dataclass(frozen=True)
class PoolingCall:
    id_prefix: ClassVar[str] = "pool-"

    body: PoolingBody
    variant: Variant
    plan: Plan

    @classmethod
    def prepare(
        cls, form: type[PoolingBody], variant: Variant, given: object, limits: RequestLimits
    ) -> "PoolingCall":
        body, pooler = form.read(given), variant.pooler(form.task)
        params = PoolingParams(
            **{f.name: getattr(body, f.name, None) for f in fields(PoolingParams)}
        )
        pooler.check(params)
        if len(rows := body.rows()) > MOST_INPUTS:
            problem = (
                f"{form.rows_field} holds {len(rows):,} texts, and the limit is {MOST_INPUTS:,}"
            )
            raise InvalidRequestError(problem, param=form.rows_field, code="request_too_large")
        limits.check_text(form.rows_field, rows)
        if form is EmbeddingBody:
            rows = [[text] for text in as_meant([text for (text,) in rows], pooler.passages)]

        def name_row(error: SamebitsError, row: int) -> None:
            error.args = (f"{form.rows_field}[{row}]: {error}",)
            if isinstance(error, InvalidRequestError):
                error.param = f"{form.rows_field}[{row}]"

        return cls(
            body,
            variant,
            pooler.plan(form.task, rows, [params] * len(rows), name_row, body.cache_salt),
        )

    @property
    def result_bytes(self) -> int:
        """An upper estimate, with the response."""
        each = _BYTES_PER_INPUT + _BYTES_PER_VALUE * self.variant.pooler(self.body.task).width
        return sum(each + _BYTES_PER_TOKEN * len(r.prompt.token_ids) for r in self.plan.requests)

    def response(self, outputs: Sequence[Result], *, id: str, created: int) -> Json:
        tokens = sum(len(result.prompt_token_ids) for result in outputs)
        return {
            "id": id,
            "object": "list",
            "created": created,
            "model": self.body.model,
            "system_fingerprint": str(self.variant.fingerprint),
            **self.body.answer(self.plan.results(outputs)),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _several(name: str, given: str | list[Any]) -> list[Any]:
    if not given and not isinstance(given, str):
        raise field_error(name, f"must hold a text or token ids, not {brief(given)}")
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def _about(result: Result, index: int) -> Json:
    cut = {"truncated_tokens": result.truncated_tokens, "warnings": result.warnings}
    return {"index": index, "digest": result.digest, **(cut if result.warnings else {})}

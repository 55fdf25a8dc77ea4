"""Requests to embed, score or classify, and what becomes of their vectors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.chat.prompts.builder import PromptBuilder
from samebits.chat.prompts.passages import Passage, Passages
from samebits.checkpoint.pipeline import Task
from samebits.engine.core import Engine
from samebits.engine.requests.request import Pooling, Request, Sampling, VariantSpec
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    vector_digest,
)
from samebits.params import PoolingParams
from samebits.util.arrays import FloatArray
from samebits.util.portable_math import exp
from samebits.util.validation import brief, check_text, field_error

Result = PoolingRequestOutput[Any]
_NO_SAMPLING = Sampling()
_USUAL_PROMPTS = (["query"], ["document", "passage", "corpus"])  # of a pair's two sides


@dataclass(frozen=True)
class Plan:
    """The requests behind some rows. A cosine needs two, and rows share those of the same text."""

    requests: list[Request]
    rows: list[list[int]]

    def results(self, of_requests: Sequence[Result]) -> list[Result]:
        return [joined([of_requests[index] for index in row]) for row in self.rows]


@dataclass(frozen=True)
class Pooler:
    spec: VariantSpec
    passages: Passages
    prompts: PromptBuilder
    engine: Engine

    def plan(
        self,
        task: Task,
        rows: Sequence[Sequence[object]],
        params: Sequence[PoolingParams],
        name_row: Callable[[SamebitsError, int], object] = lambda *_: None,
        cache_salt: str | None = None,
    ) -> Plan:
        """Each row is a text or a pair. `name_row` may add to the error of one."""
        plan, known = Plan([], []), dict[object, int]()
        for index, (row, asked) in enumerate(zip(rows, params, strict=True)):
            try:
                texts = [self._passage(text) for given in row for text in _sides(given)]
                keys = self._parts(task, texts, asked)
                for key in keys:
                    if known.setdefault(key, len(plan.requests)) == len(plan.requests):
                        plan.requests.append(
                            self._request(task, *key, self.spec.salt_for(cache_salt))
                        )
            except SamebitsError as error:
                name_row(error, index)
                raise
            plan.rows.append([known[key] for key in keys])
        return plan

    def check(self, asked: PoolingParams) -> None:
        """What would be wrong with any row."""
        pipeline, context = self.passages.pipeline, self.passages.context
        for name in ("dimensions", "normalize") if pipeline.labels else ():
            if getattr(asked, name) is not None:
                raise field_error(name, "is only for a model that embeds")
        if (asked.dimensions or 0) > (width := self.width):
            raise field_error("dimensions", f"is {asked.dimensions}, but the model gives {width}")
        if asked.prompt_name not in (None, *pipeline.prompts):
            known = ", ".join(map(repr, pipeline.prompts)) or "none. Pass the text as prefix"
            raise field_error(
                "prompt_name", f"is {brief(asked.prompt_name)}, but the checkpoint has {known}"
            )
        if (asked.truncate_prompt_tokens or 0) > context:
            problem = f"is {asked.truncate_prompt_tokens}, but the model's limit is {context}"
            raise field_error("truncate_prompt_tokens", problem)

    def dimensions(self, asked: PoolingParams) -> int:
        return min(asked.dimensions or self.passages.pipeline.dimensions or self.width, self.width)

    @property
    def width(self) -> int:
        """Of the model's vector."""
        pipeline = self.passages.pipeline
        pooled = len(pipeline.modes) * self.engine.model.shape.width
        return len(pipeline.labels) or (pipeline.dense[-1].outputs if pipeline.dense else pooled)

    def _passage(self, given: object) -> str | tuple[int, ...]:
        if isinstance(given, Mapping) and given.keys() in ({"prompt"}, {"prompt_token_ids"}):
            (given,) = given.values()
        if isinstance(given, list | tuple | np.ndarray):
            return tuple(self.prompts.check_token_ids("prompt_token_ids", given))
        return check_text("text", given)

    def _parts(
        self, task: Task, texts: list[Any], asked: PoolingParams
    ) -> list[tuple[tuple[Any, ...], str, PoolingParams]]:
        """The texts and the prefix of each of a row's requests."""
        pipeline = self.passages.pipeline
        self.check(asked)
        if len(texts) not in {"embed": [1], "score": [2]}.get(task, [1, 2]):
            raise InvalidRequestError(
                f"{task} cannot take {len(texts)} texts as one row", param="prompt"
            )
        given = asked.prefix if asked.prompt_name is None else pipeline.prompts[asked.prompt_name]
        if given and not isinstance(texts[0], str):
            raise field_error("prompt_token_ids", "take neither prefix nor prompt_name")
        default = pipeline.prompts.get(pipeline.default_prompt or "", "")
        if task != "score" or pipeline.labels:
            return [(tuple(texts), default if given is None else given, asked)]
        query, document = (
            next((pipeline.prompts[name] for name in names if pipeline.prompts.get(name)), default)
            for names in _USUAL_PROMPTS
        )
        return [
            ((texts[0],), query if given is None else given, asked),
            ((texts[1],), document, asked),
        ]

    def _request(
        self, task: Task, given: Sequence[Any], prefix: str, asked: PoolingParams, salt: bytes
    ) -> Request:
        passages, model, keep = self.passages, self.engine.model, asked.truncate_prompt_tokens
        texts: list[Passage] = [text if isinstance(text, str) else list(text) for text in given]
        prompt = passages.prompt(texts, prefix, passages.context if keep == -1 else keep)
        self.engine.check_fits(len(prompt.token_ids))
        skips = not passages.pipeline.pools_prompt and isinstance(texts[0], str)
        first = min(passages.tokens_of_prefix(prefix), len(prompt.token_ids) - 1) if skips else 0
        finish = partial(self._labelled, task) if passages.pipeline.labels else self._embedding
        assert model.readout
        pooling = Pooling(model.readout.positions(prompt.token_ids, first), partial(finish, asked))
        return Request(
            self.spec,
            replace(prompt, is_whole=model.both_ways),
            _NO_SAMPLING,
            salt=salt,
            pooling=pooling,
        )

    def _embedding(self, asked: PoolingParams, vector: FloatArray) -> EmbeddingOutput:
        pipeline = self.passages.pipeline
        wishes = (asked.normalize, asked.use_activation, pipeline.normalises)
        wide = vector[: self.dimensions(asked)].astype(np.float64)
        if next(wish for wish in wishes if wish is not None):
            wide /= math.sqrt(_dot(wide, wide)) or 1.0
        values = wide.astype(np.float32).tolist()
        return EmbeddingOutput(values, vector_digest(values))

    def _labelled(self, task: Task, asked: PoolingParams, logits: FloatArray) -> Any:
        pipeline, values = self.passages.pipeline, logits.tolist()
        squashing = pipeline.squashing
        if asked.use_activation is not None:
            usual = squashing or ("softmax" if values[1:] else "sigmoid")
            squashing = usual if asked.use_activation else None
        if squashing == "softmax":
            values = _softmax(values)
        elif squashing == "sigmoid":
            values = [_softmax([value, 0.0])[0] for value in values]
        values = np.array(values, np.float32).tolist()
        if task == "score":
            return ScoringOutput(values[0], vector_digest(values))
        return ClassificationOutput(values, vector_digest(values), list(pipeline.labels))


def joined(results: Sequence[Result]) -> Result:
    """A row's one result, or the cosine of its two."""
    if not results[1:]:
        return results[0]
    a, b = (np.array(result.outputs.embedding) for result in results)
    score = float(np.float32(_dot(a, b) / (math.sqrt(_dot(a, a) * _dot(b, b)) or 1.0)))
    return replace(
        results[1],
        outputs=ScoringOutput(score, vector_digest([score])),
        prompt_token_ids=results[0].prompt_token_ids + results[1].prompt_token_ids,
        truncated_tokens=sum(result.truncated_tokens for result in results),
    )


def _sides(given: object) -> list[object]:
    """A pair is written as transformers' pipelines take it."""
    if isinstance(given, Mapping) and given.keys() == {"text", "text_pair"}:
        return [given["text"], given["text_pair"]]
    return [given]


def _dot(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    return math.fsum((a * b).tolist())


def _softmax(logits: Sequence[float]) -> list[float]:
    peak = max(logits)
    weights = [exp(logit - peak) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]

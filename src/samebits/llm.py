"""The `LLM` class: the public door."""

import asyncio
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from numbers import Integral
from typing import Any, Self

from samebits import foreign
from samebits.adapters.new_weights import Pairs
from samebits.adapters.request import LoRARequest
from samebits.chat.templates.renderer import ChatOptions
from samebits.checkpoint.fingerprint import Fingerprint
from samebits.checkpoint.pipeline import Task
from samebits.engine.requests.defaults import with_own_seeds
from samebits.engine.requests.request import Request
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    LabelOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from samebits.params import PoolingParams, PromptType, SamplingParams
from samebits.runtime.choosing import label_output, label_params
from samebits.runtime.pooling import joined
from samebits.runtime.public_tokenizer import PublicTokenizer
from samebits.runtime.streaming import POLL_SECONDS, Stream
from samebits.runtime.variant import Variant, load_variant
from samebits.settings import INSIDE_SAMPLING_PARAMS, EngineSettings
from samebits.util import progress
from samebits.util.validation import brief, check_integer, field_error, lists_keywords

Conversation = Sequence[Mapping[str, Any]]
ParamsPerRow = SamplingParams | Sequence[SamplingParams] | None
AdaptersPerRow = LoRARequest | Sequence[LoRARequest | None] | None
PoolingPerRow = PoolingParams | Sequence[PoolingParams] | None
Texts = PromptType | Iterable[PromptType]
_Row = Callable[..., Request]  # of a variant and `params`
_Futures = Sequence[concurrent.futures.Future[Any]]

# transformers takes sampling settings as keywords, so they get advice too.
_CALL_KEYWORDS = {**foreign.SAMPLING, **INSIDE_SAMPLING_PARAMS, **foreign.CALL}


class LLM:
    """A model from the hub, a folder of safetensors, a GGUF file, or a LoRA adapter of one.

    A result depends only on its request, its seed and `fingerprint`. Any number of threads may call
    at once, and they share one batch. The keywords are the fields of `EngineSettings`. With
    a `seed`, each request that has none is handed one, the same from run to run.
    """

    @lists_keywords(*fields(EngineSettings))
    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = None, **settings: Any
    ) -> None:
        engine = EngineSettings.from_keywords("LLM", settings)
        variant = load_variant(model, engine, None if seed is None else check_integer("seed", seed))
        self._open_variant: Variant | None = variant
        self._tokenizer: PublicTokenizer | None = None
        self._last_fingerprint = variant.fingerprint

    @property
    def fingerprint(self) -> Fingerprint:
        """Of everything but the request that a result depends on."""
        variant = self._open_variant
        return variant.fingerprint if variant else self._last_fingerprint

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: ParamsPerRow = None,
        *,
        use_tqdm: bool = True,
        lora_request: AdaptersPerRow = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Continue raw prompts, in which special tokens are control tokens.

        A prompt is a string, `{"prompt_token_ids": [...]}`, or
        `{"prompt": ..., "multi_modal_data": {"image": ...}}`.
        """
        rows = _raw_rows(prompts, keywords)
        return _results(self._run(self._prepare(rows, sampling_params, lora_request), use_tqdm))

    @lists_keywords(*fields(ChatOptions))
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsPerRow = None,
        *,
        use_tqdm: bool = True,
        lora_request: AdaptersPerRow = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them. Special tokens in a message stay text."""
        rows = _chat_rows(messages, keywords)
        return _results(self._run(self._prepare(rows, sampling_params, lora_request), use_tqdm))

    @lists_keywords(*fields(ChatOptions))
    def choose(
        self,
        messages: Conversation | Sequence[Conversation],
        choices: Sequence[str] | Sequence[Sequence[str]],
        sampling_params: ParamsPerRow = None,
        *,
        use_tqdm: bool = True,
        lora_request: AdaptersPerRow = None,
        **keywords: Any,
    ) -> list[LabelOutput]:
        """Rank whole labels as the answer to each conversation. Options as for `chat`.

        `choices` is one list of labels, or a list for each conversation.
        """
        if keywords.get("tools"):
            raise field_error("tools", "cannot go with choose(), whose answer is a label")
        rows = _chat_rows(messages, keywords)
        given: Any = list(choices) if _is_many(choices) else choices
        is_for_each = isinstance(given, list) and given and all(map(_is_many, given))
        labels = _per_row("choices", given, len(rows)) if is_for_each else [given] * len(rows)
        params = map(label_params, labels, _per_row("sampling_params", sampling_params, len(rows)))
        futures = self._run(self._prepare(rows, list(params), lora_request), use_tqdm)
        return _results(futures, lambda future: label_output(future.result()))

    @lists_keywords(*fields(PoolingParams))
    def embed(
        self,
        prompts: Texts,
        pooling_params: PoolingPerRow = None,
        *,
        use_tqdm: bool = True,
        **keywords: Any,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text or list of token ids. The keywords are `PoolingParams`' fields."""
        return self._pool(
            "embed", [[row] for row in _rows(prompts)], pooling_params, use_tqdm, keywords
        )

    @lists_keywords(*fields(PoolingParams))
    def score(
        self,
        queries: Texts,
        documents: Texts,
        /,
        pooling_params: PoolingPerRow = None,
        *,
        use_tqdm: bool = True,
        **keywords: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document fits one query, or its own. A model that embeds gives cosines."""
        firsts, seconds = _rows(queries), _rows(documents)
        own = _per_row(
            "queries", firsts * len(seconds) if len(firsts) == 1 else firsts, len(seconds)
        )
        return self._pool(
            "score", list(zip(own, seconds, strict=True)), pooling_params, use_tqdm, keywords
        )

    @lists_keywords(*fields(PoolingParams))
    def classify(
        self,
        prompts: Texts,
        pooling_params: PoolingPerRow = None,
        *,
        use_tqdm: bool = True,
        **keywords: Any,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Each label's probability for each text, or for `{"text": ..., "text_pair": ...}`."""
        return self._pool(
            "classify", [[row] for row in _rows(prompts)], pooling_params, use_tqdm, keywords
        )

    async def agenerate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: ParamsPerRow = None,
        *,
        use_tqdm: bool = False,
        lora_request: AdaptersPerRow = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """`generate` for asyncio. Cancelling it frees its work."""
        rows = await asyncio.to_thread(_raw_rows, prompts, keywords)
        requests = await asyncio.to_thread(self._prepare, rows, sampling_params, lora_request)
        return await self._await(requests, use_tqdm)

    @lists_keywords(*fields(ChatOptions))
    async def achat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsPerRow = None,
        *,
        use_tqdm: bool = False,
        lora_request: AdaptersPerRow = None,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """`chat` for asyncio. Cancelling it frees its work."""
        rows = await asyncio.to_thread(_chat_rows, messages, keywords)
        requests = await asyncio.to_thread(self._prepare, rows, sampling_params, lora_request)
        return await self._await(requests, use_tqdm)

    def stream(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Any,
    ) -> Stream:
        """Answer one conversation as a closable iterator of `Delta`. Options as for `chat`."""
        chat_options = ChatOptions.from_keywords("stream", options)
        variant = self._variant_for(lora_request)
        return Stream(variant, variant.prepare_chat(messages, sampling_params, chat_options))

    def render_chat(
        self, messages: Conversation, *, lora_request: LoRARequest | None = None, **options: Any
    ) -> str:
        """The text that the template makes of one conversation. Options as for `chat`."""
        chat_options = ChatOptions.from_keywords("render_chat", options)
        return self._variant_for(lora_request).chat_prompt(messages, chat_options).text or ""

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` or `embed` makes of this text, with BOS or the like."""
        return self._variant.prompts.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
        return self._variant.detokenize("ids", ids)

    def get_tokenizer(self) -> PublicTokenizer:
        """With the everyday methods of transformers' tokenizers, but without that library."""
        if self._tokenizer is None:
            self._tokenizer = PublicTokenizer(self._variant)
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Its fields are unset, so the checkpoint's defaults apply."""
        return SamplingParams()

    def load_weights(self, weights: Pairs) -> None:
        """Replace some or all of the model's tensors, from (name, array or tensor) pairs.

        All apply or none. Earlier requests finish on the old weights, and later ones wait.
        """
        self._variant.model.load_weights(weights)

    def close(self) -> None:
        """Stop the engine and free its memory. Requests that are still running fail."""
        variant, self._open_variant = self._open_variant, None
        if variant is not None:
            variant.close()
            self._last_fingerprint = variant.fingerprint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _variant(self) -> Variant:
        if self._open_variant is None:
            raise SamebitsError("this LLM has been closed", code="closed")
        return self._open_variant

    def _variant_for(self, adapter: object) -> Variant:
        if adapter is None:
            return self._variant
        if not isinstance(adapter, LoRARequest):
            raise field_error("lora_request", f"must be a LoRARequest, not {brief(adapter)}")
        if adapter.lora_tensors is not None:
            return self._variant.with_tensors(adapter)
        return self._variant.with_adapter(adapter.lora_path)

    def _prepare(
        self, rows: Sequence[_Row], sampling_params: ParamsPerRow, lora_request: AdaptersPerRow
    ) -> list[Request]:
        requests = []
        adapters = _per_row("lora_request", lora_request, len(rows))
        variants: dict[object, Variant] = {}  # so that one call reads each adapter once
        for index, params in enumerate(_per_row("sampling_params", sampling_params, len(rows))):
            try:
                adapter = adapters[index]
                key: object = id(adapter)
                if isinstance(adapter, LoRARequest):
                    key = (
                        os.fspath(adapter.lora_path),
                        id(adapter.lora_tensors),
                        id(adapter.peft_config),
                    )
                if key not in variants:
                    variants[key] = self._variant_for(adapter)
                requests.append(rows[index](variants[key], params=params))
            except SamebitsError as error:
                raise _naming_row(error, index) from None
        return with_own_seeds(requests)

    def _pool(
        self,
        task: Task,
        rows: Sequence[Sequence[object]],
        params: PoolingPerRow,
        show_progress: bool,
        keywords: Mapping[str, Any],
    ) -> list[Any]:
        own = foreign.keep_known(
            f"{task}()", keywords, PoolingParams.__dataclass_fields__, foreign.POOLING
        )
        given = _per_row("pooling_params", params or PoolingParams(), len(rows))
        if wrong := [each for each in given if not isinstance(each, PoolingParams)]:
            raise field_error("pooling_params", f"must be a PoolingParams, not {brief(wrong[0])}")
        asked = {each: replace(each, **own) for each in set(given)}
        plan = self._variant.pooler(task).plan(
            task, rows, [asked[each] for each in given], _naming_row
        )
        futures = self._run(plan.requests, show_progress)
        return _results(plan.rows, lambda row: joined([futures[index].result() for index in row]))

    def _run(self, requests: Sequence[Request], show_progress: bool) -> _Futures:
        futures = self._variant.submit_all(requests)
        try:
            self._wait(futures, show_progress)
        finally:
            for future in futures:  # after Ctrl-C; finished ones are unaffected
                future.cancel()
        return futures

    async def _await(self, requests: Sequence[Request], show_progress: bool) -> list[RequestOutput]:
        futures = self._variant.submit_all(requests)
        with progress.bar("Generating", len(futures), show=show_progress, unit="prompt") as bar:
            waits = [asyncio.wrap_future(future) for future in futures]  # these pass a cancel on
            for wait in waits:
                wait.add_done_callback(lambda _: bar.update())
            await asyncio.gather(*waits, return_exceptions=True)
        return _results(futures)

    def _wait(self, futures: _Futures, show_progress: bool) -> None:
        counters = self._variant.engine.counters
        tokens_before = counters.generated_tokens
        finished: list[object] = []
        for future in futures:
            future.add_done_callback(finished.append)
        title = "Generating" if self._variant.task == "generate" else "Reading"
        with progress.bar(title, len(futures), show=show_progress, unit="prompt") as bar:
            for future in futures:
                while not future.done():
                    concurrent.futures.wait([future], timeout=POLL_SECONDS)
                    if tokens := counters.generated_tokens - tokens_before:
                        bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                    bar.update(len(finished) - bar.n)
            bar.update(len(futures) - bar.n)


def _raw_rows(prompts: Any, keywords: Mapping[str, Any]) -> list[_Row]:
    given = foreign.keep_known("generate()", keywords, ["prompt_token_ids"], _CALL_KEYWORDS)
    if (token_ids := given.get("prompt_token_ids")) is not None:
        if prompts is not None:
            raise field_error("prompt_token_ids", "cannot go with prompts")
        prompts = token_ids
    return [partial(Variant.prepare_raw, prompt=row) for row in _rows(prompts)]


def _rows(prompts: Any) -> list[Any]:
    rows = list(prompts) if _is_many(prompts) else [prompts]
    return [rows] if rows and isinstance(rows[0], Integral) else rows


def _chat_rows(messages: Any, keywords: Mapping[str, Any]) -> list[_Row]:
    known = ChatOptions.__dataclass_fields__
    options = ChatOptions(**foreign.keep_known("chat()", keywords, known, _CALL_KEYWORDS))
    rows: list[Any] = list(messages) if _is_many(messages) else [messages]
    if rows and not any(isinstance(row, list | tuple) for row in rows):
        rows = [rows if _is_many(messages) else messages]
    return [partial(Variant.prepare_chat, messages=row, options=options) for row in rows]


def _results(
    rows: Sequence[Any], read: Callable[[Any], Any] = concurrent.futures.Future.result
) -> list[Any]:
    """The first failure is raised, and holds the results of the other rows."""
    results, failure = [], None
    for index, row in enumerate(rows):
        try:
            results.append(read(row))
        except Exception as error:
            results.append(None)
            if failure is None or not isinstance(failure, SamebitsError):
                failure = _naming_row(error, index) if isinstance(error, SamebitsError) else error
    if isinstance(failure, SamebitsError):
        failure.results = results
    if failure:
        raise failure
    return results


def _is_many(rows: object) -> bool:
    """Lists, arrays, generators and table columns all hold rows. A string or dict is one row."""
    if hasattr(type(rows), "columns"):  # a table of pandas, Polars or Arrow yields no rows
        raise InvalidRequestError(
            f"a {type(rows).__name__} is a whole table. Pass one column, as in table['text'], or "
            "a list with one prompt or conversation for each row",
            param="prompts",
        )
    return hasattr(rows, "__iter__") and not isinstance(rows, str | bytes | Mapping)


def _per_row(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InvalidRequestError(f"there are {count} prompts but {len(given)} {name}", param=name)
    return given


def _naming_row(error: SamebitsError, row: int) -> SamebitsError:
    error.args = (f"row {row}: {error}",)
    return error

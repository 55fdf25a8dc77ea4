"""The `LLM` class: the public door."""

import concurrent.futures
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any, Self

from samebits.engine.request import Request
from samebits.errors import InvalidRequestError, SamebitsError
from samebits.outputs import RequestOutput
from samebits.params import SamplingParams
from samebits.prompts.chat import ChatOptions
from samebits.runtime.pipeline import Pipeline
from samebits.runtime.streaming import POLL_SECONDS, Stream
from samebits.settings import EngineSettings
from samebits.util import progress
from samebits.util.validation import lists_keywords, take

RawPrompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
ParamsPerRow = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model from the hub, a folder of safetensors, or a GGUF file.

    A result depends only on its request, its seed and `fingerprint`. Any number of threads may call
    at once, and they share one batch. The keywords are the fields of `EngineSettings`.
    """

    @lists_keywords(*fields(EngineSettings))
    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        pipeline = Pipeline(model, EngineSettings.from_keywords("LLM", settings))
        self._open_pipeline: Pipeline | None = pipeline
        self.fingerprint = pipeline.fingerprint

    def generate(
        self,
        prompts: RawPrompt | Sequence[RawPrompt],
        sampling_params: ParamsPerRow = None,
        *,
        use_tqdm: bool = True,
        **unknown: object,
    ) -> list[RequestOutput]:
        """Continue raw prompts, in which special tokens are control tokens.

        A prompt is a string, `{"prompt_token_ids": [...]}`, or
        `{"prompt": ..., "multi_modal_data": {"image": ...}}`.
        """
        _refuse_keywords("generate", unknown)
        rows = list(prompts) if _is_many(prompts) else [prompts]
        return self._run(self._pipeline.prepare_raw, rows, sampling_params, use_tqdm)

    @lists_keywords(*fields(ChatOptions))
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: ParamsPerRow = None,
        *,
        use_tqdm: bool = True,
        **keywords: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them. Special tokens in a message stay text."""
        options = ChatOptions(**take(keywords, fields(ChatOptions)))
        _refuse_keywords("chat", keywords)
        rows: list[Any] = list(messages) if _is_many(messages) else [messages]
        if rows and not any(isinstance(row, list | tuple) for row in rows):
            rows = [rows if _is_many(messages) else messages]

        def prepare(conversation: object, params: SamplingParams | None) -> Request:
            return self._pipeline.prepare_chat(conversation, params, options)

        return self._run(prepare, rows, sampling_params, use_tqdm)

    def stream(
        self, messages: Conversation, sampling_params: SamplingParams | None = None, **options: Any
    ) -> Stream:
        """Answer one conversation as a closable iterator of `Delta`. Options as for `chat`."""
        chat_options = ChatOptions.from_keywords("stream", options)
        request = self._pipeline.prepare_chat(messages, sampling_params, chat_options)
        return Stream(self._pipeline, request)

    def render_chat(self, messages: Conversation, **options: Any) -> str:
        """The text that the template makes of one conversation. Options as for `chat`."""
        chat_options = ChatOptions.from_keywords("render_chat", options)
        return self._pipeline.chat_prompt(messages, chat_options).text or ""

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` makes of this text, BOS included where the model uses one."""
        return self._pipeline.prompts.tokenize(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
        return self._pipeline.tokenizer.decode(self._pipeline.prompts.check_token_ids("ids", ids))

    def close(self) -> None:
        """Stop the engine and free its memory. Requests that are still running fail."""
        pipeline, self._open_pipeline = self._open_pipeline, None
        if pipeline is not None:
            pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _pipeline(self) -> Pipeline:
        if self._open_pipeline is None:
            raise SamebitsError("this LLM has been closed", code="closed")
        return self._open_pipeline

    def _run(
        self,
        prepare: Callable[[Any, SamplingParams | None], Request],
        rows: Sequence[object],
        sampling_params: ParamsPerRow,
        show_progress: bool,
    ) -> list[RequestOutput]:
        requests = []
        for index, params in enumerate(_params_per_row(sampling_params, len(rows))):
            try:
                requests.append(prepare(rows[index], params))
            except SamebitsError as error:
                raise _naming_row(error, index) from None
        futures = self._pipeline.submit_all(requests)
        try:
            self._wait(futures, show_progress)
        finally:
            for future in futures:  # after Ctrl-C; finished ones are unaffected
                future.cancel()
        for index, future in enumerate(futures):
            if isinstance(failure := future.exception(), SamebitsError):
                failure.results = [None if f.exception() else f.result() for f in futures]
                raise _naming_row(failure, index)
        return [future.result() for future in futures]

    def _wait(self, futures: Sequence[concurrent.futures.Future[Any]], show_progress: bool) -> None:
        counters = self._pipeline.engine.counters
        tokens_before = counters.generated_tokens
        finished: list[object] = []
        for future in futures:
            future.add_done_callback(finished.append)
        with progress.bar("Generating", len(futures), show=show_progress, unit="prompt") as bar:
            for future in futures:
                while not future.done():
                    concurrent.futures.wait([future], timeout=POLL_SECONDS)
                    tokens = counters.generated_tokens - tokens_before
                    bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
                    bar.update(len(finished) - bar.n)
            bar.update(len(futures) - bar.n)


def _is_many(rows: object) -> bool:
    """Lists, arrays, generators and table columns all hold rows. A string or dict is one row."""
    return hasattr(rows, "__iter__") and not isinstance(rows, str | bytes | Mapping)


def _params_per_row(params: Any, count: int) -> Sequence[SamplingParams | None]:
    if not isinstance(params, list | tuple):
        return [params] * count
    if len(params) != count:
        raise InvalidRequestError(
            f"there are {count} prompts but {len(params)} sampling_params", param="sampling_params"
        )
    return params


def _naming_row(error: SamebitsError, row: int) -> SamebitsError:
    error.args = (f"row {row}: {error}",)
    return error


def _refuse_keywords(method: str, keywords: Mapping[str, Any]) -> None:
    """transformers takes sampling settings as keywords, so say where they go here."""
    if keywords:
        name = next(iter(keywords))
        SamplingParams(**{name: keywords[name]})  # raises for names that are not ours at all
        raise InvalidRequestError(
            f"{method}() takes {name} inside SamplingParams({name}=...)", param=name
        )

"""A loaded model behind one narrow door: prepare a request, then submit it.

Every front end (Python, command line, HTTP, batch jobs) goes through here, which is why they all
give the same bits. Everything on a `Variant` is thread-safe.
"""

import contextlib
import datetime
import gc
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from samebits.adapters.reading import (
    Adapter,
    check_base,
    open_adapter,
    open_base,
    read_adapter,
    take_adapter,
)
from samebits.adapters.request import LoRARequest
from samebits.chat.chats import Chats
from samebits.chat.grammars.constraint import Constrainer, StructuredAnswer, listener_for
from samebits.chat.prompts.builder import PromptBuilder
from samebits.chat.prompts.passages import Passages
from samebits.chat.templates.jinja import FIXED_DATE
from samebits.chat.templates.renderer import ChatOptions
from samebits.checkpoint.config import Config
from samebits.checkpoint.finder import Finder
from samebits.checkpoint.fingerprint import Fingerprint, hash_content
from samebits.checkpoint.pipeline import Task, read_pipeline
from samebits.checkpoint.source import CONFIG, Source
from samebits.engine.requests.defaults import SamplingDefaults, checked_params, end_tokens
from samebits.engine.requests.request import Prompt, Request, VariantSpec
from samebits.engine.requests.ticket import Choice, Listener, Ticket
from samebits.errors import CapacityError, CheckpointError, InvalidRequestError, SamebitsError
from samebits.families import GGUF, is_encoder
from samebits.outputs import RequestOutput
from samebits.params import SamplingParams
from samebits.runtime.languages import Language
from samebits.runtime.model import Model
from samebits.runtime.pooling import Pooler
from samebits.settings import EngineSettings
from samebits.util.machine import free_memory, gigabytes
from samebits.util.recent import RecentlyUsed
from samebits.util.validation import brief

_NEGLIGIBLE_BYTES = 10_000_000  # not worth asking the system about
_WAYS = {
    "generate": " text. Use a checkpoint of sentence-transformers, or a sequence classifier",
    "embed": " texts, with embed(), `samebits embed` or /v1/embeddings",
    "score": " pairs of texts, with score(), /v1/rerank or /score",
    "classify": " texts, with classify() or /classify",
}


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A vocabulary is a million objects and no garbage. Searching them is a sixth of a start."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def load_variant(
    name: str | os.PathLike[str], settings: EngineSettings, seed: int | None = None
) -> "Variant":
    """Of a model, or of an adapter on the base model that it names."""
    finder = Finder(GGUF, settings.download_dir)
    source = finder.model(name, settings.revision)
    adapter = read_adapter(source) if source.is_adapter() else None
    model = Model(open_base(source, finder) if adapter else source, settings, seed)
    return start_variant(model, source, adapter)


def start_variant(
    model: Model, source: Source, adapter: Adapter | None, most_bytes: int | None = None
) -> "Variant":
    """`source` is the adapter's, if there is one."""
    language = model.languages.of_adapter(source) if adapter else model.languages.base
    model.start(most_bytes)
    try:
        return Variant(model, source.name, language, adapter)
    except BaseException:
        model.close()
        raise


def task_of(name: str | os.PathLike[str], settings: EngineSettings) -> Task:
    """From its small files. What is wrong with them is left for `load_variant` to say."""
    with contextlib.suppress(SamebitsError):
        source = Finder(GGUF, settings.download_dir).model(name, settings.revision)
        if not source.is_gguf:
            config = Config(source.read_json(CONFIG), CONFIG)
            if pipeline := read_pipeline(source, config, is_encoder(config)):
                return pipeline.task
    return "generate"


def does(own: Task | None, task: Task) -> bool:
    """Whether a model that is made for one task can do another."""
    return task == own or (own, task) in (("embed", "score"), ("score", "classify"))


def check_task(name: str, own: Task, task: Task, wish: str = "") -> None:
    if not does(own, task):
        raise InvalidRequestError(
            f"{name} cannot {wish or task}: it is a model to {own}{_WAYS[own]}",
            param="model",
            code="unsupported_task",
        )


@dataclass(frozen=True, eq=False)
class Adaptation:
    """What a variant adds to its model. It holds nothing of the model, and so can outlast it."""

    name: str
    adapter: Adapter | None
    language: Language | None  # if it has its own

    @classmethod
    def of(cls, variant: "Variant") -> "Adaptation":
        has_own = variant.language is not variant.model.languages.base
        return cls(variant.name, variant.adapter, variant.language if has_own else None)

    def on(self, model: Model) -> "Variant":
        return Variant(model, self.name, self.language or model.languages.base, self.adapter)


class Variant:
    """The base model, or one adapter on it. Those of one model share a batch, and any of them can
    submit what another has prepared."""

    def __init__(
        self, model: Model, name: str, language: Language, adapter: Adapter | None
    ) -> None:
        self.model, self.name, self.adapter, self.task = model, name, adapter, model.task
        if adapter:
            self.check_does("generate", "take an adapter")
        self.engine, self.settings = model.engine, model.settings
        self.max_model_len, self.takes_images = model.max_model_len, model.tiler is not None
        self.language, self.tokenizer = language, (tokenizer := language.tokenizer)
        decoder = self.engine.version.decoder
        base_size = decoder.shape.vocabulary
        self.vocabulary = size = (
            self.engine.version.fit(adapter).vocabulary if adapter else base_size
        )
        ends = end_tokens([model.generation, model.config, model.text_config]) | tokenizer.end_ids
        self.defaults = SamplingDefaults(
            model.generation, ends, size, self.max_model_len, model.seed, tokenizer.special_ids
        )
        rows = decoder.embedding_rows + size - base_size
        self.prompts = PromptBuilder(
            tokenizer,
            language.templates,
            model.tiler,
            rows,
            model.why_no_images,
            has_mmproj=model.mmproj.whole is not None,
        )
        constrainer = Constrainer(tokenizer, size, self.defaults.end_tokens)
        self.constrainer = language.constrainers.setdefault(size, constrainer)
        self._chats = Chats(self.prompts.renderer, tokenizer, self.constrainer)
        parts = (
            model.fingerprint_parts
            | language.parts
            | ({"adapter": adapter.digest} if adapter else {})
        )
        renderer = self.prompts.renderer
        if not model.architecture.tiler and any(map(renderer.needs_parts, renderer.own_templates)):
            # A job whose engine gave this template strings had other prompts, and must not go on.
            parts["chat_template"] = hash_content([parts["chat_template"], "parts"])
        self._spec = VariantSpec(tokenizer, size, min(tokenizer.size, size), adapter, parts)
        self._adapted: RecentlyUsed[Hashable, Variant] = RecentlyUsed(2 * self.settings.max_loras)
        if model.pipeline:
            self.prompts.ending = tokenizer.frames[0].after
            passages = Passages(
                tokenizer, model.pipeline, language.templates.get("default"), self.max_model_len
            )
            self._pooler = Pooler(self._spec, passages, self.prompts, self.engine)

    def check_does(self, task: Task, wish: str = "") -> None:
        check_task(self.name, self.task, task, wish)

    def pooler(self, task: Task) -> Pooler:
        self.check_does(task)
        return self._pooler

    @property
    def fingerprint(self) -> Fingerprint:
        return self._spec.fingerprint(self.engine.version.digest)

    def close(self) -> None:
        """Requests that are still running fail."""
        self.model.close()

    def with_adapter(self, place: str | os.PathLike[str]) -> "Variant":
        """The base model with the adapter that this folder or hub name now holds."""
        self.check_does("generate", "take an adapter")
        try:
            key = folder_state(place)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read the adapter {brief(place)}: {error}") from None
        if (adapted := self._adapted.get(key)) is None:
            source = open_adapter(place, Finder(GGUF, self.settings.download_dir))
            check_base(source, self.model.source)
            adapter, language = read_adapter(source), self.model.languages.of_adapter(source)
            self._adapted.put(key, adapted := Variant(self.model, source.name, language, adapter))
        return adapted

    def with_tensors(self, request: LoRARequest) -> "Variant":
        """The base model with the adapter that these tensors now are."""
        adapter = take_adapter(request, self.model.source)
        if (adapted := self._adapted.get(adapter)) is None:
            adapted = Variant(self.model, adapter.name, self.model.languages.base, adapter)
            self._adapted.put(adapter, adapted)
        return adapted

    def prepare_raw(self, prompt: object, params: SamplingParams | None) -> Request:
        """Check, tokenise and compile one prompt of `LLM.generate`, on the caller's thread."""
        if isinstance(prompt, Mapping) and "cache_salt" in prompt:
            prompt, params = dict(prompt), checked_params(params)
            params.cache_salt = prompt.pop("cache_salt") or params.cache_salt
        elif (
            isinstance(prompt, list | np.ndarray)
            and len(prompt)
            and isinstance(prompt[0], Integral)
        ):
            prompt = {"prompt_token_ids": prompt}
        request = self._request(lambda limit: self.prompts.from_raw(prompt, limit), params)
        return self.constrainer.constrain(request, StructuredAnswer.asked_by(params))

    def prepare_chat(
        self, messages: object, params: SamplingParams | None, options: ChatOptions
    ) -> Request:
        """Check, render, tokenise and compile one conversation, on the caller's thread."""
        if options.date is None:  # the clock may reach only answers that vary anyway
            is_repeatable = self.defaults.is_repeatable(checked_params(params))
            options = replace(
                options, date=FIXED_DATE if is_repeatable else str(datetime.date.today())
            )
        request = self._request(lambda limit: self.chat_prompt(messages, options, limit), params)
        return self._chats.request(replace(request, date=options.date), params, options)

    def chat_prompt(
        self, messages: object, options: ChatOptions, context: int | None = None
    ) -> Prompt:
        self.check_does("generate", "chat")
        messages = self.language.opened(messages)
        return self.prompts.from_chat(*self._chats.for_template(messages, options), context)

    def detokenize(self, name: str, token_ids: object) -> str:
        decode = self.tokenizer.decode if self.task == "generate" else self.tokenizer.readable
        return decode(self.prompts.check_token_ids(name, token_ids))

    def submit(self, request: Request, listener: Listener | None = None) -> Future[RequestOutput]:
        """Join the running batch. Cancelling the future frees the request's work."""
        return self.submit_all([request], listener)[0]

    def submit_all(
        self, requests: Sequence[Request], listener: Listener | None = None
    ) -> list[Future[Any]]:
        later, ids = self.model.results.deliver_later, self.model.request_ids
        tickets = [
            Ticket(each, listener_for(each, listener), later, next(ids)) for each in requests
        ]
        self.model.loop.submit(tickets)
        return [ticket.future for ticket in tickets]

    def result_of(self, choice: Choice) -> RequestOutput:
        """One finished choice, before the others end. Not for requests that score the prompt."""
        return self.model.results.result_of(choice)

    def new_ticket(self, request: Request) -> Ticket:
        """For an engine that the caller steps. The result is there when its last step returns."""
        return Ticket(request, None, self.model.results.deliver)

    def _request(self, build: Callable[[int], Prompt], params: SamplingParams | None) -> Request:
        """`build` takes the length at which to give up on the prompt, or 0 for none."""
        self.check_does("generate")
        asked = checked_params(params)
        kept = self.defaults.tokens_to_keep(asked)
        prompt = build(self.max_model_len) if kept is None else self._last_tokens(build(0), kept)
        images, most = sum(len(span.images) for span in prompt.spans), self.settings.most_images
        if most is not None and images > most:
            raise InvalidRequestError(
                f"the prompt has {images} image(s), and limit_mm_per_prompt allows {most}",
                param="image",
            )
        sampling = self.defaults.resolve(asked, prompt, lambda w: self.prompts.tokenize(w, False))
        sampling = replace(sampling, reports_processed=self.settings.reports_processed)
        salt = self._spec.salt_for(asked.cache_salt)
        prompt = replace(prompt, spans=[replace(span, salt=salt) for span in prompt.spans])
        request = Request(self._spec, prompt, sampling, salt=salt)
        self.engine.check_fits(len(prompt.token_ids))
        _check_result_fits(request)
        return request

    def _last_tokens(self, prompt: Prompt, count: int) -> Prompt:
        if len(prompt.token_ids) <= count:
            return prompt
        if prompt.spans:
            raise InvalidRequestError(
                f"truncate_prompt_tokens cannot cut a prompt that has images, and this one has "
                f"{len(prompt.token_ids)} tokens, of which {count} may be kept",
                param="truncate_prompt_tokens",
            )
        token_ids = list(prompt.token_ids[-count:])
        if count > 1 and prompt.token_ids[0] == self.tokenizer.bos_id:  # models go astray without
            token_ids[0] = prompt.token_ids[0]
        text = prompt.text and self.tokenizer.decode(token_ids)
        return replace(prompt, text=text, token_ids=token_ids)


def folder_state(place: str | os.PathLike[str]) -> Hashable:
    """It changes when a folder's files do. A hub name is read once."""
    folder = Path(place).expanduser()
    stats = {file.name: file.stat() for file in folder.glob("*") if file.is_file()}
    files = [(n, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats.items()]
    return os.fspath(place), frozenset(files)


def _check_result_fits(request: Request) -> None:
    """Only the part that is certain counts, since most answers end long before `max_tokens`."""
    asked = request.sampling
    may_stop = asked.end_tokens or asked.stop
    size = request.bytes_for(asked.min_tokens if may_stop else asked.max_tokens)
    if size > _NEGLIGIBLE_BYTES and size > (free := free_memory()):
        raise CapacityError(
            f"the result would take {gigabytes(size)}, but only {gigabytes(free)} of memory is "
            "free. Lower n, max_tokens or logprobs"
        )

"""A loaded model behind one narrow door: prepare a request, then submit it.

Every front end (Python, command line, HTTP, batch jobs) goes through here, which is why they all
give the same bits. Everything on a `Pipeline` is thread-safe.
"""

import contextlib
import hashlib
import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from numbers import Integral

import numpy as np

from samebits.backends import open_backend
from samebits.backends.protocol import Backend
from samebits.checkpoint.config import Config
from samebits.checkpoint.fingerprint import Fingerprint, hash_content, hash_weights
from samebits.checkpoint.quantisers import is_quantised_with
from samebits.checkpoint.source import Source, open_source, open_tokenizer_source
from samebits.engine.core import Engine
from samebits.engine.defaults import SamplingDefaults, checked_params, end_tokens
from samebits.engine.image_cache import on_new_thread
from samebits.engine.limits import Limits
from samebits.engine.loop import EngineLoop
from samebits.engine.request import Prompt, Request
from samebits.engine.results import ResultMaker
from samebits.engine.ticket import Choice, Listener, Ticket
from samebits.errors import CapacityError, InvalidRequestError
from samebits.models.families import find_architecture
from samebits.models.tiling import open_tiler
from samebits.models.weights import Weights
from samebits.outputs import RequestOutput
from samebits.params import SamplingParams
from samebits.prompts.builder import PromptBuilder
from samebits.prompts.chat import ChatOptions
from samebits.prompts.template import find_templates
from samebits.prompts.tokenizer import Tokenizer
from samebits.settings import EngineSettings
from samebits.structured.chats import Chats
from samebits.structured.constraint import Constrainer, StructuredAnswer, listener_for
from samebits.util.machine import free_memory, gigabytes

_NEGLIGIBLE_BYTES = 10_000_000  # not worth asking the system about


class Pipeline:
    def __init__(
        self, model: str | os.PathLike[str], settings: EngineSettings, seed: int | None = None
    ) -> None:
        """With a `seed`, a request that has none gets one made from it and from its prompt."""
        words = source = open_source(model, settings.revision, settings.download_dir)
        if settings.tokenizer is not None:
            words = open_tokenizer_source(settings.tokenizer, settings.download_dir)
        self.name = source.name
        self.settings = settings
        with contextlib.ExitStack() as on_failure:
            # Whatever can be refused without the weights is, before they are fetched.
            backend = None if source.has_configs else _backend_for(source, settings, on_failure)
            config, generation = (
                Config(source.read_json(filename), filename)
                for filename in ("config.json", "generation_config.json")
            )
            architecture = find_architecture(config)
            _check_stored_method(config, settings)
            text = architecture.text_config(config)
            self.max_model_len = _context_limit(text, settings)
            self.tokenizer = Tokenizer(words)
            image_settings = settings.mm_processor_kwargs or {}
            tiler = open_tiler(architecture.tiler, source, config, image_settings)
            self.takes_images = tiler is not None
            templates = find_templates(words, self.tokenizer.settings, self.takes_images)
            if not templates and words is not source:
                own_settings = source.read_json("tokenizer_config.json")
                templates = find_templates(source, own_settings, self.takes_images)
            self.vocabulary = text.size("vocab_size")  # the head's width
            ends = end_tokens([generation, config, text]) | self.tokenizer.end_ids
            self.defaults = SamplingDefaults(
                generation, ends, self.vocabulary, self.max_model_len, seed
            )

            backend = backend or _backend_for(source, settings, on_failure)
            int8 = settings.quantization == "int8"
            weights = Weights(source.open_tensors(), backend, int8, settings.full_precision)
            decoder = architecture.load(config, weights)
            limits = Limits.choose(settings, decoder, self.max_model_len)
            self.engine = Engine(decoder, limits, self.tokenizer.size, on_new_thread)
            self.fingerprint = Fingerprint.of(
                {
                    "weights": hash_weights(source.weight_files()),
                    "config": hash_content([config.values, generation.values]),
                    "tokenizer": hash_content(self.tokenizer.stored),
                    "chat_template": hash_content(templates),
                    "image_settings": hash_content(tiler and tiler.settings.values),
                    "dtype": "float32" if settings.full_precision else "auto",
                    "max_model_len": str(self.max_model_len),
                    **({"quantization": "int8"} if int8 else {}),
                    **backend.identity,
                }
            )
            on_failure.pop_all()
        self.templates = templates
        self.prompts = PromptBuilder(self.tokenizer, templates, tiler, decoder.embedding_rows)
        self.constrainer = Constrainer(self.tokenizer, self.vocabulary, self.defaults.end_tokens)
        model_type = config.text("model_type")
        self._chats = Chats(model_type, self.prompts.renderer, self.tokenizer, self.constrainer)
        self._results = ResultMaker(self.tokenizer, self.fingerprint)
        self._ids = map(str, itertools.count())
        self._loop = EngineLoop(self.engine, self._results)
        self._finalizer = weakref.finalize(self, self._loop.close)  # also runs at exit

    @property
    def is_alive(self) -> bool:
        return self._loop.is_alive

    def close(self) -> None:
        """Requests that are still running fail."""
        self._finalizer()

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
        request = self._request(lambda limit: self.chat_prompt(messages, options, limit), params)
        return self._chats.request(request, params, options)

    def chat_prompt(
        self, messages: object, options: ChatOptions, context: int | None = None
    ) -> Prompt:
        return self.prompts.from_chat(*self._chats.for_template(messages, options), context)

    def submit(self, request: Request, listener: Listener | None = None) -> Future[RequestOutput]:
        """Join the running batch. Cancelling the future frees the request's work."""
        return self.submit_all([request], listener)[0]

    def submit_all(
        self, requests: Sequence[Request], listener: Listener | None = None
    ) -> list[Future[RequestOutput]]:
        later = self._results.deliver_later
        tickets = [
            Ticket(
                request,
                listener_for(request, listener),
                self.tokenizer,
                self.vocabulary,
                later,
                next(self._ids),
            )
            for request in requests
        ]
        self._loop.submit(tickets)
        return [ticket.future for ticket in tickets]

    def result_of(self, choice: Choice) -> RequestOutput:
        """One finished choice, before the others end. Not for requests that score the prompt."""
        return self._results.result_of(choice)

    def new_ticket(self, request: Request) -> Ticket:
        """For an engine that the caller steps. The result is there when its last step returns."""
        return Ticket(request, None, self.tokenizer, self.vocabulary, self._results.deliver)

    def _request(self, build: Callable[[int], Prompt], params: SamplingParams | None) -> Request:
        """`build` takes the length at which to give up on the prompt, or 0 for none."""
        asked = checked_params(params)
        kept = self.defaults.tokens_to_keep(asked)
        prompt = build(self.max_model_len) if kept is None else self._last_tokens(build(0), kept)
        sampling = self.defaults.resolve(asked, prompt, lambda w: self.prompts.tokenize(w, False))
        salt = hashlib.sha256(asked.cache_salt.encode()).digest() if asked.cache_salt else b""
        request = Request(prompt, sampling, salt=salt)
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
        token_ids = prompt.token_ids[-count:]
        return Prompt(prompt.text and self.tokenizer.decode(token_ids), token_ids)


def _check_stored_method(config: Config, settings: EngineSettings) -> None:
    method = settings.quantization
    if method is not None and method != "int8" and not is_quantised_with(config, method):
        raise InvalidRequestError(
            f"quantization is {method!r}, but the checkpoint is not stored that way. Leave it "
            "out, or use 'int8', the one method that is applied while loading",
            param="quantization",
        )


def _context_limit(text: Config, settings: EngineSettings) -> int:
    limit = text.size("max_position_embeddings")
    if (settings.max_model_len or 0) > limit:
        raise InvalidRequestError(
            f"max_model_len is {settings.max_model_len}, but the model's limit is {limit}",
            param="max_model_len",
        )
    return settings.max_model_len or limit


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


def _backend_for(
    source: Source, settings: EngineSettings, on_failure: contextlib.ExitStack
) -> Backend:
    """One that has room for the weights."""
    int8 = settings.quantization == "int8"
    size = source.weight_bytes(halved=not settings.full_precision, int8=int8)
    backend = open_backend(settings, size)
    on_failure.callback(backend.close)
    if backend.identity["backend"] == "cpu":  # which does not round float32
        size = source.weight_bytes(int8=int8)
    if size > (free := backend.free_memory()):
        raise CapacityError(
            f"{source.name} has {gigabytes(size)} of weights, but only {gigabytes(free)} "
            "of memory is free. Use a smaller or quantised model, or a larger machine"
        )
    return backend

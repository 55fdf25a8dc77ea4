"""From a row to its line of output, on whichever machine holds the engine."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from samebits.engine.requests.request import Request
from samebits.errors import CapacityError, GenerationError, InvalidRequestError, SamebitsError
from samebits.jobs.inputs.keys import request_key, with_seed
from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.records import encode_record
from samebits.jobs.running.adapters import Adapters
from samebits.jobs.running.exchanges import Exchange, OpenAiExchange, PoolingExchange
from samebits.jobs.settings import JobSettings
from samebits.outputs import RequestOutput
from samebits.params import PoolingParams, SamplingParams
from samebits.runtime.variant import Variant
from samebits.util.validation import Json, field_error

_DECODERS = 4  # a decoded photo takes a hundred megabytes


@dataclass(frozen=True)
class Answer:
    line: bytes  # the record, with its newline
    error: Json | None = None
    generated_tokens: int = 0
    is_reused: bool = False


Deliver = Callable[[Answer | BaseException], None]
"""Called once, on any thread. An exception is no fault of the row's, and stops the job."""


class Answerer:
    """Turns rows into answers on one engine. Any number of threads may call `start`."""

    def __init__(
        self,
        variant: Variant,
        settings: JobSettings,
        is_openai: bool = False,
        folder: Path = Path(),
        labels: Iterable[str] = (),
    ) -> None:
        """`labels` are the adapters that cells are known to name. Paths start at `folder`."""
        if settings.task != variant.task:
            variant.check_does(settings.task)
            raise field_error(
                "model", f"is one to {variant.task}, but the job is to {settings.task}"
            )
        adapters = Adapters(variant, settings, folder, labels)
        variant, self.adapters = adapters.default, adapters.fingerprints
        self._variant_for = adapters.for_model if is_openai else adapters.for_cell
        self.fingerprint = variant.fingerprint
        self.capacity = 2 * variant.engine.limits.sequences  # one batch runs, and one waits
        self._variant, self._settings = variant, settings
        self.in_force = settings.in_force(variant.defaults)
        self._decoding = threading.BoundedSemaphore(_DECODERS)
        self._running: set[Future[RequestOutput]] = set()
        self._is_cancelled = False
        self._kind = (
            OpenAiExchange
            if is_openai
            else Exchange
            if variant.task == "generate"
            else PoolingExchange
        )
        if not is_openai:
            self._check_settings()

    def _check_settings(self) -> None:
        """Refuse now what would otherwise make an error record of every row."""
        settings = self._settings
        if settings.task != "generate":
            self._variant.pooler(settings.task).check(PoolingParams(**settings.sampling_params))
            return
        params = SamplingParams(**settings.sampling_params)
        try:
            if settings.raw:
                self._variant.prepare_raw("Hi", params)
            else:
                messages = [{"role": "user", "content": "Hi"}]
                self._variant.prepare_chat(messages, params, settings.chat_options())
        except InvalidRequestError as error:
            if error.code != "context_length_exceeded":
                raise
        if settings.image_column and not self._variant.takes_images:
            problem = f"{self._variant.name} reads only text, but the job has an image column"
            cause = self._variant.model.why_no_images
            raise InvalidRequestError(
                f"{problem}. The cause: {cause}" if cause else problem, param="image_column"
            )

    def start(self, row: Row, deliver: Deliver) -> None:
        """The row's images have been fetched."""
        exchange = self._kind(row, self._variant, self._settings)
        try:
            exchange.variant = self._variant_for(row.adapter)
            with self._decoding if row.images else contextlib.nullcontext():
                requests = _prepare(exchange)
            futures = self._variant.submit_all(requests)
        except Exception as error:
            deliver(_failure(exchange, error))
            return
        self._running.update(futures)
        if self._is_cancelled:
            self.cancel()
        unfinished, lock = set(futures), threading.Lock()

        def on_done(future: Future[RequestOutput]) -> None:
            self._running.discard(future)
            with lock:
                unfinished.discard(future)
                if unfinished:
                    return
            # A future keeps its callbacks, so the list is emptied to leave no cycle behind.
            finished, futures[:] = futures[:], []
            deliver(_outcome(exchange, finished))

        for future in futures[:]:
            future.add_done_callback(on_done)

    def cancel(self) -> None:
        """Free an engine that lives on after the job."""
        self._is_cancelled = True
        for future in self._running.copy():
            future.cancel()


def _prepare(exchange: Exchange) -> list[Request]:
    if exchange.row.error:
        raise exchange.row.error
    try:
        key, requests = request_key(exchange.row, exchange.settings), exchange.requests()
        samples = any(each.sampling.draws for each in requests)
        exchange.key = with_seed(key, exchange.row) if key and samples else key
        return requests
    except (SamebitsError, MemoryError, OSError):
        raise
    except Exception as error:  # it would stop the job at this row again on every resume
        message = f"preparing the row raised {type(error).__name__}, which is a bug in samebits"
        raise GenerationError(message, code="internal_error") from error


def _outcome(
    exchange: Exchange, futures: Sequence[Future[RequestOutput]]
) -> Answer | BaseException:
    try:
        results = [future.result() for future in futures]
        answers = (each for r in results if isinstance(r, RequestOutput) for each in r.outputs)
        tokens = sum(len(output.token_ids) for output in answers)
        return _answer(exchange, exchange.record(results) | {"request": exchange.key}, tokens)
    except Exception as error:
        return _failure(exchange, error)


def _failure(exchange: Exchange, error: Exception) -> Answer | BaseException:
    if isinstance(error, InvalidRequestError | GenerationError):
        return _answer(exchange, exchange.error_record(error), 0)
    if isinstance(error, MemoryError):
        error = CapacityError("memory ran out")
    if isinstance(error, SamebitsError):  # a new one, since the rows of a failed step share theirs
        return type(error)(f"line {exchange.row.line}: {error}", code=error.code)
    return error


def _answer(exchange: Exchange, record: Json, tokens: int) -> Answer:
    if exchange.image_hashes:
        record["image_hashes"] = exchange.image_hashes
    return Answer(encode_record(record), record["error"], tokens)

"""One row on its way through an engine: the requests that it makes, and the record that it gets."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from samebits import openai_api
from samebits.chat.grammars.constraint import check_answer
from samebits.chat.prompts.images import Picture
from samebits.engine.requests.request import Request
from samebits.errors import GenerationError, InvalidRequestError, SamebitsError
from samebits.jobs.inputs.image_files import ImageFile
from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.records import (
    POOLED_FIELDS,
    adapter_fields,
    pooled_record,
    result_record,
)
from samebits.jobs.settings import JobSettings
from samebits.openai_api.pooling import EMBEDDINGS_URL, EmbeddingBody, PoolingCall
from samebits.openai_api.request_limits import UNLIMITED
from samebits.openai_api.responses import RESPONSES_URL, ResponsesCall
from samebits.outputs import CompletionOutput, RequestOutput
from samebits.params import PoolingParams
from samebits.runtime.variant import Variant
from samebits.util.validation import Json, brief, field_error

_URLS = (openai_api.CHAT_URL, openai_api.COMPLETIONS_URL, RESPONSES_URL, EMBEDDINGS_URL)
_OF_AN_ANSWER = ["text", "finish_reason", "parsed", "digest", "usage", "seed"]


@dataclass
class Exchange:
    row: Row
    variant: Variant
    settings: JobSettings
    image_hashes: list[str] = field(default_factory=list)
    key: str | None = None  # of its request, once that is known to be sound
    _chat: Request | None = None

    def requests(self) -> list[Request]:
        row, pictures = self.row, [self._open(file) for file in self.row.images]
        if row.raw_prompt is not None:
            prompt = {"prompt": row.raw_prompt, "multi_modal_data": {"image": pictures}}
            return [self.variant.prepare_raw(prompt, row.params)]

        def filled(part: str | int) -> object:
            return part if isinstance(part, str) else {"type": "image", "image": pictures[part]}

        messages = [m | {"content": list(map(filled, m["content"]))} for m in row.messages]
        options = self.settings.chat_options(**row.tool_options)
        self._chat = self.variant.prepare_chat(messages, row.params, options)
        return [self._chat]

    def record(self, results: Sequence[Any]) -> Json:
        [result], row = results, self.row
        is_constrained = row.params is not None and row.params.structured_outputs is not None
        faults = filter(None, map(_why_unparsed, result.outputs)) if is_constrained else ()
        fault = next(iter(faults), None) or self._unfit_call(result)
        error = self._error("incomplete_output", fault) if fault else None
        return {"id": row.id, **result_record(result), "error": error, "input": row.input}

    def error_record(self, error: SamebitsError) -> Json:
        pooled = POOLED_FIELDS.get(self.variant.task)
        empty = [pooled, "digest", "usage"] if pooled else _OF_AN_ANSWER
        return {
            "id": self.row.id,
            **dict.fromkeys(empty),
            "fingerprint": str(self.variant.fingerprint),
            **adapter_fields(self.variant.fingerprint),
            "error": self._error(error.code, str(error)),
            "input": self.row.input,
        }

    def _unfit_call(self, result: RequestOutput) -> str | None:
        if self._chat is not None:
            try:
                for output in result.outputs:
                    check_answer(self._chat, output)
            except GenerationError as error:
                return str(error)
        return None

    def _open(self, file: ImageFile) -> Picture:
        picture = file.open()
        self.image_hashes.append(picture.digest.hex())
        return picture

    def _error(self, code: str, message: str) -> Json:
        return {"code": code, "message": message, "line": self.row.line}


class PoolingExchange(Exchange):
    def requests(self) -> list[Request]:
        task, params = self.variant.task, PoolingParams(**self.settings.sampling_params)
        return self.variant.pooler(task).plan(task, [self.row.texts], [params]).requests

    def record(self, results: Sequence[Any]) -> Json:
        [result], row = results, self.row
        return {"id": row.id, **pooled_record(result), "error": None, "input": row.input}


class OpenAiExchange(Exchange):
    """Answers in OpenAI's Batch output format, with failures in the same file."""

    _call: openai_api.Call | PoolingCall

    def requests(self) -> list[Request]:
        row, files = self.row, iter(self.row.images)

        def load_image(_: str) -> bytes:
            content = self._open(next(files)).content  # in the order of `row.images`
            assert isinstance(content, bytes)
            return content

        def prepare(body: object, url: str = openai_api.CHAT_URL) -> openai_api.Call:
            template, seed = self.settings.chat_template, self.settings.seed_for(row.id)
            return openai_api.prepare(
                self.variant, url, body, load_image, template, default_seed=seed
            )

        if row.url not in _URLS:
            raise field_error("url", f"must be one of {', '.join(_URLS)}, not {brief(row.url)}")
        if not isinstance(row.body, dict):
            raise field_error("body", f"must be a JSON object, not {brief(row.body)}")
        if row.url == EMBEDDINGS_URL:
            self._call = PoolingCall.prepare(EmbeddingBody, self.variant, row.body, UNLIMITED)
            return self._call.plan.requests
        if row.url == RESPONSES_URL:
            self._call = ResponsesCall.prepare(row.body, prepare, UNLIMITED)
        else:
            self._call = prepare(row.body, row.url)
        if self._call.stream:
            raise InvalidRequestError("stream must be false in a batch file", param="stream")
        return self._call.requests

    def record(self, results: Sequence[Any]) -> Json:
        if isinstance(self._call, PoolingCall):
            tag = self._tag(*(result.digest for result in results))
        else:
            tag = self._tag(*(output.digest for result in results for output in result.outputs))
            # Cache hits depend on scheduling. Only `/v1/responses` requires their count.
            results = [replace(result, num_cached_tokens=0) for result in results]
        body = self._call.response(results, id=self._call.id_prefix + tag, created=0)
        body["usage"].pop("prompt_tokens_details", None)
        body["model"] = self._call.body.model or PurePath(self.variant.name).name
        return self._line(tag, 200, body, None)

    def error_record(self, error: SamebitsError) -> Json:
        status, body = openai_api.error_status(error), openai_api.error_body(error)
        return self._line(self._tag(error.code), status, body, self._error(error.code, str(error)))

    def _line(self, tag: str, status: int, body: Json, error: Json | None) -> Json:
        return {
            "id": f"batch_req_{tag}",
            "custom_id": self.row.id,
            "response": {"status_code": status, "request_id": f"req_{tag}", "body": body},
            "error": error,
            "fingerprint": str(self.variant.fingerprint),
            **adapter_fields(self.variant.fingerprint),
        }

    def _tag(self, *outcome: str) -> str:
        return hashlib.sha256("\n".join([str(self.row.id), *outcome]).encode()).hexdigest()[:24]


def _why_unparsed(output: CompletionOutput) -> str | None:
    if output.finish_reason == "length":
        return f"the structured output was cut off after {len(output.token_ids)} tokens"
    if output.parsed is not None or output.tool_calls or output.text.strip() == "null":
        return None
    return "the structured output met a stop string, or does not validate against the schema"

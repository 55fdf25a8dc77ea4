"""A streamed response."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from samebits.engine.requests.ticket import TokenEvent
from samebits.openai_api.bodies import ChatBody, StreamOptions
from samebits.openai_api.call import Call, token_counts, usage
from samebits.openai_api.errors import error_body
from samebits.outputs import RequestOutput
from samebits.util.validation import Json


class Chunks:
    """Each chunk holds one choice, since many clients read only the first. `row` is a prompt's."""

    ending = b"data: [DONE]\n\n"

    def __init__(self, call: Call, *, id: str, created: int) -> None:
        self._call = call
        self._head = call.head(id, created, streams=True)
        self._options = call.body.stream_options or StreamOptions()
        self._writers = [call.writers(row, streams=True) for row in range(len(call.requests))]
        self._ended: set[tuple[int, int]] = set()  # rows and choices

    def opening(self) -> Iterator[Json]:
        body, prompt = self._call.body, self._call.requests[0].prompt
        shows_ids = isinstance(body, ChatBody) and body.return_token_ids  # first, as vLLM does
        first = {"prompt_token_ids": list(prompt.token_ids)} if shows_ids else {}
        for piece in filter(None, (one.opening() for row in self._writers for one in row)):
            yield self._chunk(piece) | first
            first = {}

    def token(self, row: int, event: TokenEvent) -> Iterator[Json]:
        if piece := self._writers[row][event.index].piece(event):
            yield self._chunk(piece)
        # Every digest covers the prompt's scores, which only the whole result is sure to have.
        sampling = self._call.requests[row].sampling
        if event.finished is not None and sampling.n > 1 and sampling.prompt_logprobs is None:
            yield from self.finished(row, self._call.variant.result_of(event.finished))

    def finished(self, row: int, result: RequestOutput) -> Iterator[Json]:
        outputs = [output for output in result.outputs if (row, output.index) not in self._ended]
        self._ended.update((row, output.index) for output in outputs)
        writers = self._writers[row]
        pieces = self._call.last_pieces(writers, replace(result, outputs=outputs))
        for output, last in zip(outputs, pieces, strict=True):
            yield from map(self._chunk, [*writers[output.index].call_pieces(output), last])

    def closing(self, results: Sequence[RequestOutput]) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._head | {"choices": [], "usage": usage(results)}

    def heartbeat(self) -> Iterator[Json]:
        """Events that say nothing, where the format has any."""
        return iter(())

    def failure(self, error: Exception) -> Iterator[Json]:
        yield error_body(error)

    def _chunk(self, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = token_counts(
                sum(len(request.prompt.token_ids) for request in self._call.requests),
                sum(writer.tokens for writers in self._writers for writer in writers),
            )
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

"""What the routes share that turn their request into a chat's, and its answer back."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, Self

from pydantic import create_model

from samebits.engine.requests.ticket import TokenEvent
from samebits.errors import InvalidRequestError
from samebits.openai_api.bodies import Body, ChatBody
from samebits.openai_api.chunks import Chunks
from samebits.outputs import RequestOutput
from samebits.util.validation import Json, field_error


class TranslatedBody(Body):
    """The fields that it shares with a chat request are checked as part of that."""

    neutral: ClassVar[Json] = ChatBody.neutral | {"n": 1}
    chat_only: ClassVar[Mapping[str, str]]  # with what to use in their place

    @classmethod
    def without(cls, chat_only: Mapping[str, str]) -> type[Self]:
        """A base class with all the other fields of a chat."""
        shared: Json = {
            name: (field.annotation, field)
            for name, field in ChatBody.model_fields.items()
            if name not in chat_only
        }
        base = create_model("_SharedBody", __base__=cls, **shared)
        base.chat_only = chat_only
        return base

    @classmethod
    def read(cls, body: object) -> Self:
        for name, value in body.items() if isinstance(body, dict) else ():
            if name in cls.chat_only and value not in (None, cls.neutral.get(name)):
                raise field_error(name, f"is not a field of this route: {cls.chat_only[name]}")
        return super().read(body)

    def shared(self) -> Json:
        names = self.model_fields_set & set(ChatBody.model_fields)
        return {name: getattr(self, name) for name in names}


@contextlib.contextmanager
def naming(origins: Mapping[str, str]) -> Iterator[None]:
    """An error about a place in the chat request then names the field that the client wrote."""
    try:
        yield
    except InvalidRequestError as error:
        param = error.param or ""
        ends = [step.start() for step in re.finditer(r"[.[]|$", param[:100])]
        if known := [param[:end] for end in ends if param[:end] in origins]:
            error.param = param.replace(known[-1], origins[known[-1]], 1)
            if str(error).startswith(param):
                error.args = (error.param + str(error).removeprefix(param),)
        raise


class TranslatedChunks(Chunks):
    """The chat stream's chunks, each turned into events.

    A plain answer is the case in which the whole choice is the only chunk, so a stream always
    builds up the same one.
    """

    ending = b""

    def token(self, row: int, event: TokenEvent) -> Iterator[Json]:
        return self._of_chunks(super().token(row, event))

    def finished(self, row: int, result: RequestOutput) -> Iterator[Json]:
        return self._of_chunks(super().finished(row, result))

    def of_choice(self, choice: Json) -> Iterator[Json]:
        raise NotImplementedError

    def _of_chunks(self, chunks: Iterable[Json]) -> Iterator[Json]:
        return (event for chunk in chunks for event in self.of_choice(chunk["choices"][0]))

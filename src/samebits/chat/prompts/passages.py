"""A text or a pair, as the prompt of a model that embeds or classifies it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from samebits.chat.prompts.tokenizer import Frame, Tokenizer
from samebits.chat.templates.jinja import render
from samebits.checkpoint.pipeline import Pipeline
from samebits.engine.requests.request import Prompt
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.util.validation import field_error

Passage = str | list[int]


@dataclass(frozen=True)
class Passages:
    """Special tokens in a text are control tokens, as in a raw prompt, but not under a template."""

    tokenizer: Tokenizer
    pipeline: Pipeline
    template: str | None
    context: int

    def __post_init__(self) -> None:
        if self.pipeline.chat is not None and not self.template:
            raise CheckpointError("the checkpoint puts texts through a chat template, but has none")

    def prompt(self, texts: Sequence[Passage], prefix: str, keep: int | None) -> Prompt:
        """The ids of a single text are taken as they are. Only with `keep` is anything cut."""
        single, pair = self.tokenizer.frames
        if not texts[1:] and not isinstance(ids := texts[0], str):
            ending = single.after if ids[len(ids) - len(single.after) :] == single.after else []
            return self._cut([ids[: len(ids) - len(ending)]], Frame([], [], ending, False), keep)
        if self.pipeline.chat is not None:
            return self._templated(texts, prefix, keep)
        parts = [self._ids(prefix * (not i), text, keep) for i, text in enumerate(texts)]
        return self._cut(parts, pair if texts[1:] else single, keep)

    def tokens_of_prefix(self, prefix: str) -> int:
        """With the special ones before it."""
        if not prefix or self.pipeline.chat is not None:
            return 0
        return len(self.tokenizer.frames[0].before) + len(self._ids(prefix, "", None))

    def unframed(self, ids: list[int]) -> list[int] | None:
        """None if they lack the special tokens of a single text."""
        before, _, after, _ = self.tokenizer.frames[0]
        inner = ids[len(before) : len(ids) - len(after)]
        return inner if [*before, *inner, *after] == ids else None

    def _ids(self, prefix: str, text: Passage, keep: int | None) -> list[int]:
        if not isinstance(text, str):
            inner = self.unframed(text)
            return self._ids(prefix, "", keep) + (text if inner is None else inner)
        return self._encode(self.tokenizer.with_control_tokens(prefix + text), keep)

    def _encode(self, marked: str, keep: int | None) -> list[int]:
        if keep is None and self.tokenizer.surely_exceeds(marked, self.context):
            raise self._too_long(f"over {self.context:,}")
        return self.tokenizer.encode(marked)

    def _templated(self, texts: Sequence[Passage], prefix: str, keep: int | None) -> Prompt:
        """A cut spares what the template writes after the last text, which asks its question."""
        tokenizer, template = self.tokenizer, self.template or ""
        as_text = tokenizer.plain_text_marker(template)
        roles = ["system", *(["query", "document"] if texts[1:] else ["user"])]

        def ids_of(given: Sequence[Passage]) -> list[int]:
            said = [prefix, *(t if isinstance(t, str) else tokenizer.readable(t) for t in given)]
            messages = [
                {
                    "role": role,
                    "content": [{"type": "text", "text": text}]
                    if self.pipeline.has_parts
                    else text,
                }
                for role, text in zip(roles, map(as_text, said), strict=True)
            ]
            variables = {**tokenizer.named_tokens, **(self.pipeline.chat or {})}
            return self._encode(
                render(template, variables | {"messages": messages[not prefix :]}), keep
            )

        ids, ending = ids_of(texts), []
        if keep is not None and len(ids) > keep:
            ends = zip(*(ids_of([letter] * len(texts))[::-1] for letter in "a0"), strict=False)
            shared = next((count for count, (a, b) in enumerate(ends) if a != b), 0)
            ids, ending = ids[: len(ids) - shared], ids[len(ids) - shared :]
        return self._cut([ids], Frame([], [], ending, False), keep)

    def _cut(self, parts: Sequence[list[int]], frame: Frame, keep: int | None) -> Prompt:
        """Of two texts, the longer loses tokens first."""
        first, second = parts[0], parts[1] if parts[1:] else []
        added = len(frame.before) + len(frame.between) + len(frame.after)
        total = added + len(first) + len(second)
        if keep is None and total > self.context:
            raise self._too_long(f"{total:,}")
        if not total:
            raise InvalidRequestError("the text is empty", param="prompt")
        if keep is not None and total > keep:
            if (room := keep - added) < len(parts):
                problem = f"is {keep}, but the model's own tokens around a text take {added}"
                raise field_error("truncate_prompt_tokens", problem)
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            first, second = first[:kept], second[: room - kept]
        start = [*frame.before, *first, *frame.between]
        ids = [*start, *second, *frame.after]
        prompt = Prompt(None, ids, truncated_tokens=total - len(ids))
        return replace(prompt, second_text=len(start)) if frame.marks_second else prompt

    def _too_long(self, count: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"the text has {count} tokens, and the model's limit is {self.context:,}. Split it, "
            "or set truncate_prompt_tokens to -1 to have its end cut off",
            param="prompt",
            code="context_length_exceeded",
        )

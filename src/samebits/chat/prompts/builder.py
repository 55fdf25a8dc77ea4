"""Prompts in each public form, as token ids with their images bound to positions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samebits.chat.messages import read_messages
from samebits.chat.prompts.images import open_picture
from samebits.chat.prompts.tokenizer import Tokenizer
from samebits.chat.templates.renderer import ChatOptions, ChatRenderer
from samebits.engine.requests.defaults import context_exceeded
from samebits.engine.requests.request import ImageSpan, Prompt
from samebits.errors import InvalidRequestError
from samebits.layers.batch import TiledImage
from samebits.layers.tiling import Tiler
from samebits.util.arrays import IntArray
from samebits.util.validation import brief, check_integer, check_names, check_text, field_error

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data")
_NOT_IMAGES = {
    "video": "video is not supported, so send its frames as images",
    "audio": "audio is not supported, so send a transcript",
}


class PromptBuilder:
    """Given a `context`, it gives up on a prompt as soon as that is known not to fit."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        tiler: Tiler | None,
        num_ids: int,
        why_no_images: str = "",
        has_mmproj: bool = False,
    ) -> None:
        image_in_chat = tiler.placeholder.join(tiler.fences) if tiler else None
        # A model's answers to text must not change when an mmproj is put beside it.
        text_first = has_mmproj or (tiler is not None and tiler.optional)
        self.renderer = ChatRenderer(tokenizer, templates, image_in_chat, text_first)
        self._tokenizer = tokenizer
        self._tiler = tiler
        self._num_ids = num_ids
        self._why_no_images = why_no_images
        self.ending: Sequence[int] = ()  # of every text, where the model only reads

    def from_chat(
        self, messages: object, options: ChatOptions, context: int | None = None
    ) -> Prompt:
        conversation = read_messages(messages)
        parts = [part for message in conversation for part in message.images]
        images = self._tile([part.source for part in parts], context)
        tiled = dict(zip(map(id, parts), images, strict=True))
        rendering = self.renderer.render_in_full(conversation, options)
        images = [tiled[id(part)] for turn in rendering.turns for part in turn.images]
        warnings = [
            f"the chat template leaves out the text of a message with the role {role}, "
            "so the model did not see it"
            for role in dict.fromkeys(message.role for message in rendering.lost)
        ]
        return replace(self._from_text(rendering.text, images, context), warnings=warnings)

    def from_raw(self, prompt: object, context: int) -> Prompt:
        """A string, or a dict with `prompt` or `prompt_token_ids` and perhaps images."""
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        if not isinstance(prompt, Mapping) or ("prompt" in prompt) == (
            "prompt_token_ids" in prompt
        ):
            raise InvalidRequestError(
                "a prompt must be a string, or a dict with either prompt or prompt_token_ids "
                f"(for messages, use chat), not {brief(prompt)}",
                param="prompt",
            )
        check_names("a prompt", map(str, prompt), _PROMPT_KEYS, {})
        images = self._tile(_image_sources(prompt.get("multi_modal_data")), context)
        if "prompt" in prompt:
            text = self._tokenizer.with_control_tokens(check_text("prompt", prompt["prompt"]))
            return self._from_text(text, images, context, add_bos=True)
        token_ids = self.check_token_ids("prompt_token_ids", prompt["prompt_token_ids"], context)
        return self._finish(None, token_ids, images)

    def tokenize(self, text: object, add_bos: bool = True) -> list[int]:
        marked = self._tokenizer.with_control_tokens(check_text("text", text))
        token_ids = self._tokenizer.encode(marked)
        return [*self._with_bos(token_ids), *self.ending] if add_bos else token_ids

    def check_token_ids(self, name: str, token_ids: Any, context: int | None = None) -> list[int]:
        if hasattr(token_ids, "tolist"):  # an array or a tensor
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, list | tuple | range):
            raise field_error(name, f"must be a list, not {brief(token_ids)}")
        if context and len(token_ids) > context:
            raise context_exceeded(len(token_ids), context)
        are_plain = set(map(type, token_ids)) == {int}  # far quicker than the full check
        if are_plain and min(token_ids) >= 0 and max(token_ids) < self._num_ids:
            return list(token_ids)
        return [check_integer(name, token, 0, self._num_ids - 1) for token in token_ids]

    def _tile(self, sources: Sequence[object], context: int | None) -> list[TiledImage]:
        images: list[TiledImage] = []
        slots = 0
        for source in sources:
            if (tiler := self._tiler) is None:
                advice = "Use a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
                raise InvalidRequestError(
                    "this model reads only text, but the request has an image. "
                    + (f"The cause: {self._why_no_images}" if self._why_no_images else advice),
                    param="image",
                )
            fewest = slots + len(sources) - len(images)  # each one still to open needs a token
            if context and fewest > context:
                raise context_exceeded(fewest, context, fewest, ". The rest was not counted")
            images.append(tiler.tile(open_picture(source)))
            slots += tiler.expand(images[-1]).count(tiler.slot_token)
        return images

    def _from_text(
        self, marked: str, images: Sequence[TiledImage], context: int | None, add_bos: bool = False
    ) -> Prompt:
        expanded = marked
        if tiler := self._tiler:
            first, *others = marked.split(tiler.placeholder)
            if len(others) != len(images):
                raise InvalidRequestError(
                    f"the prompt has {len(others)} {tiler.placeholder} placeholder(s) "
                    f"but {len(images)} image(s)",
                    param="image",
                )
            pieces = (
                tiler.expand(image) + text for image, text in zip(images, others, strict=True)
            )
            expanded = first + "".join(pieces)
        if context and self._tokenizer.surely_exceeds(expanded, context):
            raise context_exceeded(f"more than {context}", context)
        token_ids = self._tokenizer.encode(expanded)
        if token_ids and add_bos:
            token_ids = self._with_bos(token_ids)
        if token_ids and max(token_ids) >= self._num_ids:
            unknown = self._tokenizer.decode([max(token_ids)])
            raise InvalidRequestError(
                f"the tokenizer has the token {unknown!r}, but the model has no embedding for it",
                param="prompt",
            )
        return self._finish(self._tokenizer.unmarked(marked), token_ids, images)

    def _with_bos(self, token_ids: list[int]) -> list[int]:
        bos, start = self._tokenizer.bos_id, 0
        if self._tiler and self._tiler.cross_attends:  # its raw format puts images before BOS
            image = self._tokenizer.special_ids.get(self._tiler.placeholder)
            start = next((i for i, t in enumerate(token_ids) if t != image), len(token_ids))
        if bos is None or bos in token_ids[: start + 1]:
            return token_ids
        return [*token_ids[:start], bos, *token_ids[start:]]

    def _finish(self, text: str | None, ids: list[int], images: Sequence[TiledImage]) -> Prompt:
        if not ids:
            raise InvalidRequestError("the prompt is empty: it has 0 tokens", param="prompt")
        if not images or self._tiler is None:
            return Prompt(text, ids)
        # Ids may include an earlier answer, and a placeholder that was generated is ordinary.
        spans = self._bind(self._tiler, ids, images, allow_surplus=text is None)
        starts = [int(span.positions[0]) for span in spans]
        return Prompt(text, ids, spans, axes=self._tiler.axes(len(ids), images, starts))

    def _bind(
        self, tiler: Tiler, ids: list[int], images: Sequence[TiledImage], allow_surplus: bool
    ) -> list[ImageSpan]:
        slots = np.flatnonzero(np.array(ids) == self._tokenizer.special_ids.get(tiler.slot_token))
        counts = [tiler.expand(image).count(tiler.slot_token) for image in images]
        if allow_surplus:
            slots = slots[: sum(counts)]
        if len(slots) != sum(counts):
            raise InvalidRequestError(
                f"the prompt has {len(slots)} {tiler.slot_token} token(s), "
                f"but its {len(images)} image(s) need {sum(counts)}",
                param="image",
            )
        if not tiler.cross_attends:
            positions = np.split(slots, np.cumsum(counts)[:-1])
            return [_span(tiler, *each) for each in zip(images, positions, strict=True)]
        # Adjacent images are seen together, until the next image that is not adjacent.
        runs = _runs(slots)
        ends = [*(int(slots[run[0]]) for run in runs[1:]), None]
        return [
            ImageSpan(tuple(images[i] for i in run), slots[run], end, cross_attended=True)
            for run, end in zip(runs, ends, strict=True)
        ]


def _runs(positions: IntArray) -> list[IntArray]:
    """The indices of each run of consecutive positions."""
    return np.split(np.arange(len(positions)), np.flatnonzero(np.diff(positions) > 1) + 1)


def _span(tiler: Tiler, image: TiledImage, positions: IntArray) -> ImageSpan:
    needed, found = tiler.runs(image), [len(run) for run in _runs(positions)]
    if needed is not None and found != needed:
        raise InvalidRequestError(
            f"the {tiler.slot_token} tokens from position {positions[0]} come in runs of "
            f"{brief(found)}, but their image needs {brief(needed)}",
            param="image",
        )
    return ImageSpan((image,), positions, int(positions[-1]) + 1, both_ways=tiler.both_ways)


def _image_sources(data: object) -> Sequence[object]:
    if data is None:
        return []
    if not isinstance(data, Mapping):
        raise field_error("multi_modal_data", 'must look like {"image": "photo.jpg"}')
    check_names("multi_modal_data", map(str, data), ["image"], _NOT_IMAGES)
    images = data.get("image", [])
    return images if isinstance(images, list | tuple) else [images]

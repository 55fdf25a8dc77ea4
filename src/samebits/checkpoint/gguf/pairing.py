"""Which mmproj file belongs to a model.

Fine-tunes and variants of one model have projectors of the same shape, with which each other's
answers are fluent and wrong. So one that was not named must also show whose it is.
"""

import re
from collections.abc import Sequence

from samebits.checkpoint.gguf import names
from samebits.checkpoint.gguf.projector import ARCHITECTURE, Projector, TextModel
from samebits.checkpoint.gguf.source import GgufSource
from samebits.checkpoint.gguf.tensors import Header
from samebits.checkpoint.model_names import are_different_models
from samebits.errors import CheckpointError
from samebits.util.validation import brief

_NAME_IT = "name it with mmproj= (--mmproj)"
_MOST_REASONS = 3


class Pairing:
    def __init__(
        self, model: GgufSource, text: TextModel, known: Sequence[type[Projector]]
    ) -> None:
        self._model, self._text, self._known = model, text, known
        self._words = names.words_of(model.filename)

    def find(self) -> str:
        """The name of the one that lies with the model and is its own. An error says why not."""
        if self._model.own_projector:
            return self._model.own_projector
        model, could_see = self._model, any(each.could_serve(self._text) for each in self._known)
        found = model.projector_names() if could_see or not model.repository else []
        found.sort(key=lambda name: not self._has_its_name(name))
        reasons = []
        for index, name in enumerate(found):
            if reason := self._objection(name):
                reasons.append(reason)
                continue
            for other in found[index + 1 :]:
                if self._are_rivals(name, other) and not self._objection(other):
                    raise CheckpointError(
                        f"both {name} and {other} could be its mmproj. Choose one, and {_NAME_IT}"
                    )
            return name
        if reasons:
            raise CheckpointError("; ".join(reasons[:_MOST_REASONS]))
        if could_see:
            place = "in its repository" if model.repository else "beside it"
            raise CheckpointError(f"none was found {place}. If it has one, {_NAME_IT}")
        raise CheckpointError(
            f"only those of the types {self._kinds()} are read, and none of them is for this model"
        )

    def _objection(self, name: str) -> str | None:
        """Its publisher put a repository's files together, but a folder may hold anything."""
        unless = f". If it is this model's, {_NAME_IT}"
        if not set(names.words_of(name)) <= set(self._words):
            return f"{name} is named for another model{unless}"
        try:
            header = self._model.peek(name)
            self.fit(header)
            ours, theirs = self._titles(header)
        except CheckpointError as error:
            if error.__cause__:  # the hub's own fault, which must not decide between two files
                raise
            return str(error).replace(str(self._model.folder / name), name)
        if ours and theirs:
            is_same = _letters(ours) == _letters(theirs)
            return None if is_same else _made_for(name, ours, theirs) + unless
        if self._model.repository or self._has_its_name(name):
            return None
        return f"{name} does not say which model it was made for{unless}"

    def _has_its_name(self, name: str) -> bool:
        return bool(self._words) and names.words_of(name) == self._words

    def _are_rivals(self, name: str, other: str) -> bool:
        """Copies in several precisions are not, nor is one whose name says less."""
        is_copy = names.without_precision(name) == names.without_precision(other)
        return not is_copy and self._has_its_name(name) == self._has_its_name(other)

    def fit(self, header: Header) -> Projector:
        """Refused if it cannot be this model's."""
        keys = header.keys
        if keys.text("general.architecture") != ARCHITECTURE:
            raise keys.fault("general.architecture", f"an mmproj's is {ARCHITECTURE!r}")
        key = "clip.vision.projector_type"
        key = key if key in keys else "clip.projector_type"
        of_its_kind = [each for each in self._known if each.kind == keys.text(key)]
        if not of_its_kind:
            raise keys.fault(key, f"only these are supported: {self._kinds()}")
        fitting = [each for each in of_its_kind if each.fits_architecture(self._text)]
        if not fitting:
            architecture = self._text.keys.text("general.architecture")
            problem = f"the model is a {architecture}, so this is another model's mmproj"
            raise keys.fault(key, problem)
        projector = fitting[0](header, self._text)
        ours, theirs = self._titles(header)
        if are_different_models(*("-".join(title.split()) for title in (ours, theirs))):
            raise CheckpointError(_made_for(keys.where, ours, theirs))
        return projector

    def _titles(self, header: Header) -> list[str]:
        """The model's and the projector's. A converter gives both the same."""
        both = (keys.text("general.name", "") for keys in (self._text.keys, header.keys))
        return [names.without_remark(title).rpartition("/")[2] for title in both]

    def _kinds(self) -> str:
        return ", ".join(sorted({each.kind for each in self._known}))


def _made_for(name: str, ours: str, theirs: str) -> str:
    return f"{name} was made for {brief(theirs)} (general.name), but the model is {brief(ours)}"


def _letters(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())

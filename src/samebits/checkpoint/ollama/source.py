"""A stored model: its GGUF file, with what its Modelfile added."""

import functools
import json
import warnings
from dataclasses import replace
from typing import Any

from samebits import foreign
from samebits.checkpoint.config import Config
from samebits.checkpoint.gguf.conventions import Conventions
from samebits.checkpoint.gguf.source import GgufSource
from samebits.checkpoint.gguf.tensors import Header
from samebits.checkpoint.ollama.store import Manifest
from samebits.checkpoint.source import GENERATION, GGUF_ADAPTER_ADVICE
from samebits.errors import CheckpointError, InvalidRequestError
from samebits.params import SamplingParams
from samebits.util.validation import Json, brief

_READ = ("model", "projector", "params", "system", "messages", "template")
_IDLE = ("license", "draft")  # they change no answer
_OUR_NAMES = {"repeat_penalty": "repetition_penalty", "num_predict": "max_tokens"}
_GENERATION_NAMES = {"max_tokens": "max_new_tokens", "stop": "stop_strings"}
# A Modelfile's values were chosen to go with Ollama's own for the others of their group.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_PENALISED_TOKENS = 64
_APPLIED = {*_SAMPLING, *_PENALTIES, *_GENERATION_NAMES, "repeat_last_n"}
_NO_JINJA = (
    "{{ raise_exception('this model has only a template in Go, which is not read. Pass tokenizer= "
    "(--tokenizer) with the hub name of the original model, or chat_template') }}"
)


class OllamaSource(GgufSource):
    def __init__(self, name: str, manifest: Manifest, known: Conventions) -> None:
        self._manifest = manifest
        layers = [layer for layer in manifest.layers() if layer.kind not in _IDLE]
        self._layers = {layer.kind: layer for layer in layers}
        _check_kinds(name, [layer.kind for layer in layers])
        for layer in layers:
            manifest.check_is_whole(layer)
        model = self._layers["model"].file
        super().__init__(name, model.parent, model.name, known)
        if projector := self._layers.get("projector"):
            self.own_projector = projector.file.name
        self.opening = self._read_opening()
        params = {_OUR_NAMES.get(key, key): v for key, v in self._json("params", dict).items()}
        self._suggested = self._as_generation_config(params)
        self.unapplied = [key for key, value in params.items() if _is_unapplied(key, value)]

    @property
    def has_only_go_template(self) -> bool:
        """A base model's template is `{{ .Prompt }}`."""
        has_jinja = any(key.startswith("tokenizer.chat_template") for key in self.keys.values)
        return not has_jinja and "".join(self._text("template").split()) not in ("", "{{.Prompt}}")

    def read_text(self, filename: str) -> str | None:
        if filename == "chat_template.jinja" and self.has_only_go_template:
            return _NO_JINJA
        text = super().read_text(filename)
        if filename != GENERATION:
            return text
        if self.unapplied:
            warnings.warn(
                f"the Modelfile of {self.name} sets {', '.join(map(brief, self.unapplied))}, which "
                "samebits does not apply. A request can have a seed, temperature, top_k, top_p and "
                "min_p of its own",
                stacklevel=1,
            )
        return json.dumps(json.loads(text or "{}") | self._suggested)

    def says_how_to_sample(self) -> bool:
        return "do_sample" in self._suggested or super().says_how_to_sample()

    @functools.cached_property
    def _header(self) -> Header:
        """Its faults name the model, since the file's name is a hash."""
        header = super()._header
        return replace(header, keys=Config(header.keys.values, self.name))

    def _read_opening(self) -> list[Json]:
        system = self._text("system")
        turns = [{"role": "system", "content": system}] if system.strip() else []
        for turn in self._json("messages", list):
            match turn:
                case {
                    "role": "system" | "user" | "assistant" as role,
                    "content": str(text),
                    **rest,
                }:
                    if not any(rest.values()):
                        turns.append({"role": role, "content": text})
                        continue
            raise CheckpointError(
                f"{self.name}: its stored message {brief(turn)} is not plain text"
            )
        return turns

    def _as_generation_config(self, params: Json) -> Json:
        given = {key: v for key, v in params.items() if key in _APPLIED and v is not None}
        if given.get("max_tokens") in (0, -1, -2):  # these set no limit
            del given["max_tokens"]
        try:
            SamplingParams(**given)
        except InvalidRequestError as error:
            raise CheckpointError(f"{self.name}: in its Modelfile, {error}") from None
        if any(given.get(key, idle) != idle for key, idle in _PENALTIES.items()):
            given.setdefault("repeat_last_n", _PENALISED_TOKENS)
        if given.keys() & _SAMPLING.keys():
            given = {"do_sample": True, **_SAMPLING, **given}
        return {_GENERATION_NAMES.get(key, key): value for key, value in given.items()}

    def _text(self, kind: str) -> str:
        layer = self._layers.get(kind)
        return self._manifest.read(layer.file, f"{kind} layer") if layer else ""

    def _json(self, kind: str, form: type) -> Any:
        try:
            content = json.loads(self._text(kind) or "null")
        except (ValueError, RecursionError):
            raise self._manifest.damaged(f"its {kind} layer is not JSON") from None
        if not isinstance(content, form | None):
            raise self._manifest.damaged(f"its {kind} layer is {brief(content)}")
        return content or form()


def _check_kinds(name: str, kinds: list[str]) -> None:
    if "adapter" in kinds:
        raise CheckpointError(f"{name} has an adapter in llama.cpp's format. {GGUF_ADAPTER_ADVICE}")
    for kind in kinds:
        if kind not in _READ:
            raise CheckpointError(f"{name} has a layer of type {brief(kind)}, which is not read")
        if kinds.count(kind) > 1:
            raise CheckpointError(f"{name} has several {kind} layers, and only one can be read")
    if "model" not in kinds:
        raise CheckpointError(f"{name} has no weights on this machine. It may be a cloud model")


def _is_unapplied(key: str, value: object) -> bool:
    """A parameter that would change nothing in a request changes nothing here."""
    rule = foreign.IdleOnly(-1) if key == "seed" else foreign.BODY.get(key)
    if key in _APPLIED or value is None or isinstance(rule, foreign.Ignored):
        return False
    return not (isinstance(rule, foreign.IdleOnly) and value in rule.idle)

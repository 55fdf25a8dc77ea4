"""What a request's `model` can name: the server's own models, and their adapters."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from starlette.requests import ClientDisconnect

from samebits.adapters.named import check_name, read_modules
from samebits.anthropic_api import anthropic_card
from samebits.checkpoint.pipeline import Task
from samebits.errors import CheckpointError, InvalidRequestError, SamebitsError
from samebits.openai_api.bodies import Body
from samebits.openai_api.call import served_fingerprint
from samebits.runtime.variant import Adaptation, Variant, does
from samebits.server import log
from samebits.server.places import own_name, spellings
from samebits.server.resident import Resident
from samebits.server.rota import Rota
from samebits.server.settings import ServerSettings
from samebits.settings import EngineSettings
from samebits.util.validation import Json, brief, field_error, without_folders


class LoadAdapterBody(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    lora_name: str
    lora_int_id: int | None = None  # only a label


@dataclass(frozen=True)
class ModelName:
    name: str
    resident: Resident
    root: str
    adaptation: Adaptation | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def ready(self) -> Variant | None:
        """Its variant, if that takes no work."""
        if (loaded := self.resident.loaded) is None:
            return None
        return loaded.adapted.get(self.adaptation) if self.adaptation else loaded.variant

    def variant(self) -> Variant:
        """During a turn. After a reload, an adapter is fitted again here, which blocks."""
        if variant := self.ready:
            return variant
        loaded, adaptation = self.resident.loaded, self.adaptation
        if loaded is None or adaptation is None:
            raise ClientDisconnect  # only a request that was abandoned outlasts its turn
        try:
            return loaded.adapted.setdefault(adaptation, adaptation.on(loaded.variant.model))
        except CheckpointError as error:  # its base's files have changed
            raise CheckpointError(without_folders(str(error)), code="invalid_adapter") from None


class Models:
    """One thread at a time may load or unload adapters, while any reads. A request keeps the
    variant that it was prepared with, whatever becomes of its name."""

    def __init__(self, rota: Rota, settings: ServerSettings) -> None:
        self._settings = settings
        self.bases = [ModelName(each.name, each, each.name) for each in rota.residents]
        # Replaced whole, so that readers need no lock.
        self._by_name = {each.name: each for each in self.bases}
        as_typed = {name: b for b in self.bases for name in spellings(b.resident.place)}
        self._base_names = ({} if settings.served_model_name else as_typed) | self._by_name
        modules = read_modules(settings.lora_modules)
        places = [*(p for each in rota.residents for p in _places_of(each)), *modules.values()]
        self._own_names = {
            str(Path(place).expanduser()): own_name(place)
            for place in sorted(places, key=len, reverse=True)
        }
        base = self.named(None).resident
        for name, place in modules.items():
            self._check_not_base("--lora-modules", name)
            try:
                variant = rota.load_before_serving(base).with_adapter(place)
            except CheckpointError as error:
                raise CheckpointError(f"--lora-modules {name}: {error}", code=error.code) from None
            self._add(name, base, variant, own_name(place))

    def all(self) -> list[ModelName]:
        return list(self._by_name.values())

    def named(self, name: object, task: Task = "generate", param: str = "model") -> ModelName:
        """No name means the first model that is made for the task, or else that can do it."""
        if name in (None, ""):
            return min(self.bases, key=lambda b: (_task(b) != task, not does(_task(b), task)))
        known = self._by_name
        if isinstance(name, str) and (found := known.get(name) or self._base_names.get(name)):
            return found
        raise InvalidRequestError(
            f"there is no model {brief(name)} here. This server has {', '.join(map(repr, known))}",
            param=param,
            code="model_not_found",
        )

    def card(self, served: ModelName) -> Json:
        """Only a loaded model has a fingerprint, since its files may change before it loads."""
        resident, variant = served.resident, served.ready
        facts, fault = resident.facts, resident.fault
        template = self._settings.chat_template if _task(served) == "generate" else None
        card = {
            "id": served.name,
            "object": "model",
            "created": served.created,
            "owned_by": "samebits",
            "root": served.root,
            "parent": resident.name if served.adaptation else None,
            "task": facts and facts.task,
            "max_model_len": facts and facts.max_model_len,
            "input_modalities": facts and ["text", *["image"] * facts.takes_images],
            "system_fingerprint": variant and served_fingerprint(variant, template),
            "loaded": variant is not None,
            **({"error": fault.message} if fault else {}),
        }
        return card | anthropic_card(card)

    def fingerprints(self) -> dict[str, str]:
        """Of the server's own models, by id. It is empty for one that is not loaded."""
        return {each.name: self.card(each)["system_fingerprint"] or "" for each in self.bases}

    def without_paths(self, message: str) -> str:
        """An error may name a checkpoint by the path that the operator typed."""
        for place, name in self._own_names.items():
            if Path(place).is_absolute():
                message = message.replace(place, name)
        return message

    def allowed_folder(self) -> Path:
        if self._settings.allow_lora_dir is None:
            raise SamebitsError(
                "adapters cannot be loaded or unloaded over HTTP. The operator can allow it with "
                "--allow-lora-dir",
                code="forbidden",
            )
        return Path(self._settings.allow_lora_dir).expanduser().resolve()

    def base_for_adapter(self, body: Json) -> ModelName:
        """The model that a body of `load` is about."""
        asked = LoadAdapterBody.read(body)
        able = [repr(each.name) for each in self.bases if _task(each) == "generate"]
        if not asked.model and able[1:]:
            raise field_error("model", f"must name the adapter's base: {' or '.join(able)}")
        return self._base_names[self.named(asked.model).resident.name]

    def load(self, base: ModelName, body: Json) -> Json:
        """During a turn of `base`."""
        asked, most = LoadAdapterBody.read(body), self._settings.max_served_loras
        name = check_name("lora_name", asked.lora_name)
        self._check_not_base("lora_name", name)
        if name in self._by_name and not asked.load_inplace:
            raise field_error("lora_name", f"{name!r} is loaded. Set load_inplace to replace it")
        if name not in self._by_name and len(self._by_name) - len(self.bases) >= most:
            raise InvalidRequestError(
                f"this server holds no more than {most} adapters (--max-served-loras). Unload one",
                code="too_many_adapters",
            )
        folder = _folder_below(self.allowed_folder(), asked.lora_path)
        root = own_name(asked.lora_path) if Path(asked.lora_path).is_absolute() else asked.lora_path
        try:
            variant = base.variant().with_adapter(folder)
        except (CheckpointError, OSError) as error:
            message = self.without_paths(str(error).replace(str(folder), root))
            message = without_folders(message)  # such as the base that it records
            raise InvalidRequestError(message, param="lora_path", code="invalid_adapter") from None
        return self._add(name, base.resident, variant, root)

    def unload(self, body: Json) -> Json:
        asked = UnloadAdapterBody.read(body)
        self.named(asked.model)
        self._check_not_base("lora_name", name := check_name("lora_name", asked.lora_name))
        gone = self.named(name, param="lora_name")
        self._by_name = {key: each for key, each in self._by_name.items() if each is not gone}
        log.info("no longer serving the adapter %s", name)
        return {"id": name, "object": "model", "deleted": True}

    def _check_not_base(self, where: str, name: str) -> None:
        if name in self._base_names:
            raise field_error(where, f"cannot be {name!r}, which names the server's own model")

    def _add(self, name: str, base: Resident, variant: Variant, root: str) -> Json:
        assert base.loaded
        base.loaded.adapted[adaptation := Adaptation.of(variant)] = variant
        card = self.card(served := ModelName(name, base, root, adaptation))
        self._by_name = self._by_name | {name: served}
        log.info("serving the adapter %s (fingerprint %s)", name, card["system_fingerprint"])
        return card


def _task(served: ModelName) -> Task | None:
    return facts.task if (facts := served.resident.facts) else None


def _places_of(resident: Resident) -> list[str]:
    """Those that an error about it may name."""
    owner = resident.loaded.variant if resident.loaded else resident.pinned
    engine = owner.settings if owner else EngineSettings()
    return list(filter(None, [resident.place, engine.tokenizer, engine.mmproj, engine.draft_model]))


def _folder_below(allowed: Path, given: str) -> Path:
    """One error for all, so that a client learns nothing of what lies elsewhere."""

    def is_inside(path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(allowed)

    try:
        folder = Path(os.path.realpath(allowed / given))
        if is_inside(folder) and folder.is_dir():
            entries = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
            if all(is_inside(each) and (each.is_file() or each.is_dir()) for each in entries):
                return folder
    except (OSError, ValueError):
        pass
    raise InvalidRequestError(
        f"lora_path {brief(given)} is not a folder that lies, with all its files, below the "
        "server's --allow-lora-dir",
        param="lora_path",
        code="adapter_not_allowed",
    )

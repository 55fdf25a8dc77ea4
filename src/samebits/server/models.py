"""What a request's `model` can name: the server's own model, and its adapters."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from samebits.adapters.named import check_name, read_modules
from samebits.anthropic_api import anthropic_card
from samebits.errors import CheckpointError, InvalidRequestError, SamebitsError
from samebits.openai_api.bodies import Body
from samebits.openai_api.call import served_fingerprint
from samebits.runtime.variant import Variant
from samebits.server.observation import log
from samebits.server.settings import ServerSettings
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
    variant: Variant
    card: Json


class Models:
    """One thread at a time may load or unload, while any reads. A request keeps the variant that
    it was prepared with, whatever becomes of its name."""

    def __init__(self, variant: Variant, settings: ServerSettings) -> None:
        self._settings = settings
        name = settings.served_model_name or own_name(variant.name)
        self._base_names = (None, "", name, settings.served_model_name or variant.name)
        modules = read_modules(settings.lora_modules)
        engine = variant.settings
        others = [engine.tokenizer, engine.mmproj, engine.draft_model, *modules.values()]
        places = filter(None, [variant.name, *others])
        self._own_names = {
            str(Path(place).expanduser()): own_name(place)
            for place in sorted(places, key=len, reverse=True)
        }
        self.base = self._served(name, variant, root=name, parent=None)
        self._by_name = {name: self.base}  # replaced whole, so that readers need no lock
        for name, place in modules.items():
            self._check_not_base("--lora-modules", name)
            try:
                self._add(name, variant.with_adapter(place), own_name(place))
            except CheckpointError as error:
                raise CheckpointError(f"--lora-modules {name}: {error}", code=error.code) from None

    def all(self) -> list[ModelName]:
        return list(self._by_name.values())

    def named(self, name: object, param: str = "model") -> ModelName:
        known = self._by_name
        if name in self._base_names:
            return self.base
        if isinstance(name, str) and name in known:
            return known[name]
        raise InvalidRequestError(
            f"there is no model {brief(name)} here. This server has {', '.join(map(repr, known))}",
            param=param,
            code="model_not_found",
        )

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

    def load(self, body: Json) -> Json:
        asked, most = LoadAdapterBody.read(body), self._settings.max_served_loras
        name = check_name("lora_name", asked.lora_name)
        self._check_not_base("lora_name", name)
        if name in self._by_name and not asked.load_inplace:
            raise field_error("lora_name", f"{name!r} is loaded. Set load_inplace to replace it")
        if name not in self._by_name and len(self._by_name) > most:
            raise InvalidRequestError(
                f"this server holds no more than {most} adapters (--max-served-loras). Unload one",
                code="too_many_adapters",
            )
        folder = _folder_below(self.allowed_folder(), asked.lora_path)
        root = own_name(asked.lora_path) if Path(asked.lora_path).is_absolute() else asked.lora_path
        try:
            variant = self.base.variant.with_adapter(folder)
        except (CheckpointError, OSError) as error:
            message = self.without_paths(str(error).replace(str(folder), root))
            message = without_folders(message)  # such as the base that it records
            raise InvalidRequestError(message, param="lora_path", code="invalid_adapter") from None
        return self._add(name, variant, root).card

    def unload(self, body: Json) -> Json:
        name = check_name("lora_name", UnloadAdapterBody.read(body).lora_name)
        self._check_not_base("lora_name", name)
        gone = self.named(name, "lora_name")
        self._by_name = {key: each for key, each in self._by_name.items() if each is not gone}
        log.info("no longer serving the adapter %s", name)
        return {"id": name, "object": "model", "deleted": True}

    def _check_not_base(self, where: str, name: str) -> None:
        if name in self._base_names:
            raise field_error(where, f"cannot be {name!r}, which names the server's own model")

    def _add(self, name: str, variant: Variant, root: str) -> ModelName:
        served = self._served(name, variant, root, self.base.name)
        self._by_name = self._by_name | {name: served}
        log.info("serving the adapter %s (fingerprint %s)", name, served.card["system_fingerprint"])
        return served

    def _served(self, name: str, variant: Variant, root: str, parent: str | None) -> ModelName:
        card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "samebits",
            "root": root,
            "parent": parent,
            "task": variant.task,
            "max_model_len": variant.max_model_len,
            "input_modalities": ["text", "image"] if variant.takes_images else ["text"],
            "system_fingerprint": served_fingerprint(variant, self._settings.chat_template),
        }
        return ModelName(name, variant, card | anthropic_card(card))


def own_name(place: str) -> str:
    """A hub name as it is, and a file or folder without the folders above it."""
    path = Path(place).expanduser()
    is_local = path.exists() or Path(str(path).rsplit(":", 1)[0]).exists()  # FOLDER:Q8_0
    return Path(os.path.normpath(path.absolute())).name if is_local else place  # a link's own name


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

"""Names, manifests and blobs. The file `manifests/HOST/OWNER/NAME/TAG` lists a model's layers."""

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samebits.errors import CheckpointError
from samebits.util.user_cache import is_closed
from samebits.util.validation import brief

_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_HOST, _OWNER, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MOST_TEXT_BYTES = 1 << 22


class Layer(NamedTuple):
    kind: str  # the end of its media type, such as `model` or `params`
    file: Path
    size: int


@dataclass(frozen=True)
class Manifest:
    store: Path
    place: tuple[str, ...]  # host, owner, name and tag

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        *path, tag = self.place
        return "/".join(path).removeprefix(f"{_HOST}/").removeprefix(f"{_OWNER}/") + f":{tag}"

    def layers(self) -> list[Layer]:
        text = self.read(self.store.joinpath("manifests", *self.place), "manifest")
        try:
            return [
                Layer(each["mediaType"].rpartition(".")[2], self._blob(each), int(each["size"]))
                for each in json.loads(text)["layers"] or ()
            ]
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise self.damaged("its manifest lists no valid layers") from None

    def read(self, file: Path, what: str) -> str:
        try:
            if not file.is_file() or file.stat().st_size > _MOST_TEXT_BYTES:
                raise self.damaged(f"its {what} is no text of at most {_MOST_TEXT_BYTES:,} bytes")
            return file.read_bytes().decode("utf-8-sig")
        except OSError as error:
            raise self.unreadable(what, error) from None
        except UnicodeDecodeError:
            raise self.damaged(f"its {what} is not UTF-8") from None

    def check_is_whole(self, layer: Layer) -> None:
        try:
            size = layer.file.stat().st_size
        except FileNotFoundError:
            raise self.damaged(f"its {layer.kind} layer is missing") from None
        except OSError as error:
            raise self.unreadable(f"{layer.kind} layer", error) from None
        if size != layer.size:
            raise self.damaged(f"its {layer.kind} layer has {size:,} bytes, not {layer.size:,}")

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} is damaged: {problem}. Pull or create it again with Ollama"
        )

    def unreadable(self, what: str, error: OSError) -> CheckpointError:
        return CheckpointError(
            f"{self.name}: its {what} cannot be read ({error.strerror}). It is in {self.store}"
        )

    def _blob(self, layer: dict[str, str]) -> Path:
        if not (digest := _DIGEST.fullmatch(layer["digest"])):
            raise self.damaged(f"its manifest has {brief(layer['digest'])} for a digest")
        return self.store / "blobs" / f"sha256-{digest[1]}"


def stores() -> list[Path]:
    given = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    # Path's own method raises if the user has no home.
    return list(map(Path, map(os.path.expanduser, [given] if given else _USUAL_STORES)))


def closed_stores() -> list[Path]:
    """Those that may hold models which this user cannot see, as a system service's often does."""
    return [store for store in stores() if is_closed(store / "manifests")]


def manifests() -> list[Manifest]:
    """Of two that have one name, the first store's."""
    found: dict[str, Manifest] = {}
    for store in stores():
        # Unlike Path.glob, it passes over hidden files and whatever cannot be read.
        for path in sorted(glob.glob("*/*/*/*", root_dir=store / "manifests")):  # noqa: PTH207
            found.setdefault(path.lower(), Manifest(store, Path(path).parts))
    return list(found.values())


def find(name: str) -> Manifest | None:
    """In any letter case. `owner/name` with no tag is the hub's, whose model may be another."""
    if name.count("/") == 1 and ":" not in name:
        return None
    return next((each for each in tags_of(name) if each.place[3].lower() == _place(name)[3]), None)


def tags_of(name: str) -> list[Manifest]:
    """The stored models whose names differ from this one at most in their tags."""
    wanted = _place(name)[:3]
    return [each for each in manifests() if [part.lower() for part in each.place[:3]] == wanted]


def _place(name: str) -> list[str]:
    if not (parts := _NAME.fullmatch(name.lower())):
        return []
    return [parts[1] or _HOST, parts[2] or _OWNER, parts[3], parts[4] or _TAG]

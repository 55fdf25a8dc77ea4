"""One GGUF model of a repository on the hub, or in its cache."""

import contextlib
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from samebits.checkpoint.gguf import names, vocabulary
from samebits.checkpoint.gguf.container import DamagedFileError, read_header
from samebits.checkpoint.gguf.conventions import Conventions
from samebits.checkpoint.gguf.source import GgufSource, read_model
from samebits.checkpoint.gguf.tensors import ROPE_DIVISORS, Header
from samebits.checkpoint.hub import Repository, status_of
from samebits.checkpoint.source import CONFIG, Source, bytes_in_memory
from samebits.device.quantised.formats import GGUF
from samebits.errors import CheckpointError

_FLOAT_BITS = re.compile(r"[._-](?:bf|fp?)(16|32)\b", re.I)  # in a file's name
# Enough for the header of a first part, which has the vocabulary, and for that of a later one.
_FIRST_HEAD_BYTES, _LATER_HEAD_BYTES = 1 << 24, 1 << 18


class GgufRepository(Repository):
    def listed_files(self) -> list[str] | None:
        """None if the hub does not list its files."""
        try:
            self._check_online()
            found = hub.list_repo_tree(self.repository, recursive=True, revision=self._revision)
            return [entry.path for entry in found]
        except Exception:  # then a request for a file tells whether more is wrong
            return None

    def listed_models(self) -> list[str] | None:
        return None if (files := self.listed_files()) is None else names.models_among(files)

    def download(self, filename: str) -> Path:
        with self._explained(filename):
            return Path(self._download(filename, self._revision))

    def remote_header(self, filename: str) -> Header | None:
        """Of a file with no vocabulary. None if it is in the cache, or its start does not tell."""
        if isinstance(self._cached(filename, self._revision), str):
            return None
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DamagedFileError):
            head = Path(folder, Path(filename).name)
            with self._explained(filename):
                head.write_bytes(self._read_head(filename, _LATER_HEAD_BYTES))
            return read_header([head], only_heads=True)
        return None

    def _read_head(self, part: str, size: int) -> bytes:
        self._check_online()
        with hub.get_session().stream(
            "GET",
            hub.hf_hub_url(self.repository, part, revision=self._revision),
            headers=build_hf_headers() | {"Range": f"bytes=0-{size - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        ) as response:
            return response.read() if response.status_code == 206 else b""

    def cached_models(self) -> tuple[Path, list[str]]:
        """The revision's folder in the cache, and the models there."""
        try:
            found = hub.snapshot_download(
                self.repository,
                revision=self._revision,
                cache_dir=self._cache,
                local_files_only=True,
                allow_patterns=[],
            )
        except (OSError, ValueError):  # none is cached, or the name is not valid
            return Path(), []
        return Path(found), names.models_among(Source("", Path(found)).find("**/*"))


class HubGgufSource(GgufRepository, GgufSource):
    """Nothing is fetched until a config or a weight is asked for."""

    def __init__(self, name: str, place: Repository, tag: str | None, known: Conventions) -> None:
        super().__init__(place.repository, place._revision, place._access)
        self.name, self._known = name, known
        self._fetched: list[Path] = []
        self._is_away = False
        try:
            with self._explained(tag or "a GGUF file"):
                self._parts = names.parts_of(self._find(tag))
                found = [self._look_up(part) for part in self._parts]
        except CheckpointError as error:
            # The hub is away or refuses, rather than saying that it lacks the model.
            if error.__cause__ is None or not (cached := self._from_cache(tag)):
                raise
            (self.folder, self._parts), self._is_away = cached, True
            self._fetched = [self.folder / part for part in self._parts]
            return
        self._download_bytes = sum(each.size or 0 for each in found)
        commits = {each.commit_hash for each in found}
        self.has_configs = all(
            isinstance(self._cached(part, commit), str)
            for part in self._parts
            for commit in commits
        )

    def weight_bytes(self, *, halved: bool = False, int8: bool = False) -> int:
        if self.has_configs:
            return super().weight_bytes(halved=halved, int8=int8)
        # Before the download, only the name tells.
        if floats := _FLOAT_BITS.search(self._parts[0]):
            return bytes_in_memory(self._download_bytes, int(floats[1]), halved, int8)
        return self._download_bytes

    def is_quantised(self) -> bool:
        if self.has_configs:
            return super().is_quantised()
        return not _FLOAT_BITS.search(self._parts[0])

    def formats_to_fetch(self) -> list[str] | None:
        """By its name. Most quantised files hold their head as Q6_K."""
        if self.has_configs:
            return None
        name = self._parts[0].upper()
        if floats := _FLOAT_BITS.search(name):
            return [f"{'b' * ('BF16' in name)}float{floats[1]}"]
        return [*(each for each in GGUF if each in name), *["Q6_K"] * ("Q8_0" not in name)]

    def read_text(self, filename: str) -> str | None:
        if filename == CONFIG:
            self.fetch_configs(checks_tokenizer=True)
        return super().read_text(filename)

    def fetch_configs(self, checks_tokenizer: bool) -> None:
        if not self.has_configs:
            self._check_heads(checks_tokenizer)
            self.weight_files()

    def weight_files(self) -> list[Path]:
        if not self._fetched:
            with self._explained(self._parts[0]), ThreadPoolExecutor(8) as pool:
                files = list(
                    pool.map(lambda p: Path(self._download(p, self._revision)), self._parts)
                )
            if len({file.parent for file in files}) > 1:
                raise self._changed()
            self._fetched, self.has_configs = files, True
            self.folder = files[0].parents[self.filename.count("/")]
        return self._fetched

    def projector_names(self) -> list[str]:
        if not self._is_away and (listed := self.listed_files()) is not None:
            return names.projectors_among(listed, self.filename)
        if (cached := super().projector_names()) or self._is_away:
            return cached
        with self._explained("the mmproj"):
            found = next(filter(self._has, names.usual_projector_names(self.repository)), None)
        return [found] if found else []

    def fetch(self, filename: str) -> Path:
        file = self.folder / filename
        if not file.exists() and self.download(filename) != file:
            raise self._changed()
        return file

    def peek(self, filename: str) -> Header:
        if not (self.folder / filename).exists() and (header := self.remote_header(filename)):
            return header
        return super().peek(filename)

    def _check_heads(self, checks_tokenizer: bool) -> None:
        """Refuse what the headers show, before the download. A header that is longer than we read,
        or on a mirror that serves no ranges, is judged after it."""
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(DamagedFileError):
            heads = [Path(folder, Path(part).name) for part in self._parts]
            for part, head in zip(self._parts, heads, strict=True):
                size = _FIRST_HEAD_BYTES if head is heads[0] else _LATER_HEAD_BYTES
                with self._explained(part):
                    head.write_bytes(self._read_head(part, size))
            header = read_header(heads, only_heads=True)
            header.tensors.pop(ROPE_DIVISORS, None)  # whose values are not here
            read_model(header, self._known)
            if checks_tokenizer:
                vocabulary.known_kind(header.keys, self._known.splittings)

    def _find(self, tag: str | None) -> str:
        if tag and names.is_gguf(tag) and self._has(tag):
            return tag
        if (listed := self.listed_models()) is not None:
            return names.choose_on_hub(self.repository, listed, tag)
        tags = [each for each in ([tag] if tag else names.DEFAULT_TAGS) if not names.is_gguf(each)]
        tried = [name for each in tags for name in names.usual_names(self.repository, each)]
        if found := next(filter(self._has, tried), None):
            return found
        raise CheckpointError(
            f"the hub has no {tried[0] if tried else tag} for {self.repository} at revision "
            f"{self._revision}, and does not list its files. Check the name and the revision, or "
            f"name the file, as in {self.repository}:FILE.gguf",
            code="model_not_found",
        )

    def _has(self, filename: str) -> bool:
        try:
            self._metadata(filename, self._revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if status_of(error) in (403, 404):  # object stores answer 403 for what they lack
                return False
            raise
        return True

    def _look_up(self, part: str) -> hub.HfFileMetadata:
        try:
            return self._metadata(part, self._revision)
        except errors.HfHubHTTPError as error:
            if status_of(error) == 404:
                raise self._missing(part) from None
            raise

    def _from_cache(self, tag: str | None) -> tuple[Path, list[str]] | None:
        """Its folder there, and its parts."""
        folder, models = self.cached_models()
        try:
            parts = names.parts_of(names.choose_on_hub("", models, tag))
        except CheckpointError:
            return None
        return (folder, parts) if all((folder / part).exists() for part in parts) else None

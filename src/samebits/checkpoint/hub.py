"""A model's files from the hub or its cache, all of one commit.

Files are fetched by name, since some mirrors list none. An optional file is absent only if the hub
says so: to guess would change the fingerprint, and perhaps the answers.
"""

import contextlib
import errno
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants, errors

from samebits.checkpoint import source
from samebits.checkpoint.source import ADAPTER, ADAPTER_WEIGHTS, CONFIG, GENERATION, Source
from samebits.errors import CheckpointError

_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_OPTIONAL = (
    GENERATION,
    _TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "preprocessor_config.json",
    "processor_config.json",
    *_TEMPLATES,
    ADAPTER,
    source.MODELOPT,
    source.MODULES,
    source.INDEX,
)
NOT_DOWNLOADED = "not_downloaded"  # an error's code
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Access(NamedTuple):
    cache: Path | None = None  # it stands in for the hub's own cache folder
    is_offline: bool = False  # then every request fails, as if the hub were away


class Repository:
    """Requests to the hub, and what their failures mean."""

    repository: str

    def __init__(self, repository: str, revision: str | None, access: Access) -> None:
        self._access, self._cache = access, access.cache
        self.repository = repository
        self._revision = revision or "main"

    def _check_online(self) -> None:
        if self._access.is_offline:
            raise ConnectionError

    def _metadata(self, filename: str, revision: str) -> hub.HfFileMetadata:
        self._check_online()
        url = hub.hf_hub_url(self.repository, filename, revision=revision)
        return hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _download(self, filename: str, revision: str) -> str:
        self._check_online()
        return hub.hf_hub_download(
            self.repository, filename, revision=revision, cache_dir=self._cache
        )

    def _cached(self, filename: str, revision: str | None) -> object:
        """Its path as a string, a record of its absence, or None."""
        return hub.try_to_load_from_cache(self.repository, filename, self._cache, revision)

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            f"{self.repository} changed on the hub while it downloaded. Try again"
        )

    @contextlib.contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # its HTTP library's errors have no common base across versions
            raise self._explain(error, wanted) from error

    def _explain(self, error: BaseException, wanted: str) -> CheckpointError:
        if self._access.is_offline:
            message = f"{wanted} of {self.repository} is not downloaded"
            return CheckpointError(message, code=NOT_DOWNLOADED)
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        refusal = None
        if isinstance(error, errors.RevisionNotFoundError):
            return CheckpointError(f"{self.repository} has no revision {self._revision} on the hub")
        if isinstance(error, errors.GatedRepoError):
            refusal = f"gated. Accept its licence at https://huggingface.co/{self.repository}, then"
        elif isinstance(error, errors.RepositoryNotFoundError):
            refusal = "missing or private. Check the name, or"
        elif (status := status_of(error)) in (401, 403):
            refusal = f"refused (status {status} for {wanted}). Check the name and your token:"
        if refusal:
            return CheckpointError(
                f"{self.repository} is not a folder, and on the hub it is {refusal} {_LOG_IN}",
                code="model_not_found",
            )
        reason = str(error).strip().split("\n")[0] or type(error).__name__
        if isinstance(error, errors.OfflineModeIsEnabled):
            reason = "it is not in the cache, and HF_HUB_OFFLINE is set"
        elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            mover = "download_dir" if self._cache else "HF_HOME"
            reason += (
                f". The cache is in {self._cache or constants.HF_HUB_CACHE}, and {mover} moves it"
            )
        elif status_of(error) is None and hasattr(error, "request"):
            reason = f"the connection to {constants.ENDPOINT} failed ({reason})"
        return CheckpointError(f"cannot download {wanted} of {self.repository}: {reason}")


class HubSource(Repository, Source):
    """`needed` is the file by which the repository is found."""

    def __init__(self, name: str, revision: str | None, needed: str, access: Access) -> None:
        super().__init__(name, revision, access)
        self.name, self._needed = name, needed
        has = {each: isinstance(self._cached(each, revision), str) for each in (CONFIG, ADAPTER)}
        if needed == CONFIG and has[ADAPTER] and not has[CONFIG] and self._probe(self._revision):
            self._needed = ADAPTER
        cached = self._cached(self._needed, revision)
        self._outage = self._probe(self._revision) if isinstance(cached, str) else None
        with self._explained(needed):
            self.folder = Path(str(cached)).parent if self._outage else self._find_snapshot()
            self._fetch_small_files()

    def formats_to_fetch(self) -> list[str] | None:
        if all(file.exists() for file in super().weight_files()):
            return None
        config = self.read_json(CONFIG)
        return [str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")]

    def weight_files(self) -> list[Path]:
        files = super().weight_files()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._fetch, [file.name for file in files if not file.exists()]))
        return files

    def adapter_file(self) -> Path:
        if not (file := super().adapter_file()).exists():
            self._fetch(file.name)
        return file

    def obtain(self, filename: str) -> bool:
        if self._is_unknown(filename):
            if self._outage:
                raise self._unknown_offline(self._outage, filename)
            self._fetch(filename, optional=True)
        return super().obtain(filename)

    def _holds(self, filename: str) -> bool:
        if super()._holds(filename) or self._outage:
            return super()._holds(filename)
        error = self._probe(self._pinned, filename)
        if error and status_of(error) not in (403, 404):
            raise self._explain(error, filename)
        if error:
            self._record_absence(filename, error)
        return not error

    def _size(self, shard: str) -> int:
        if (self.folder / shard).exists():
            return super()._size(shard)
        if self._outage:
            raise self._explain(self._outage, shard)
        with self._explained(shard):
            try:
                return self._metadata(shard, self._pinned).size or 0
            except errors.HfHubHTTPError as error:
                if status_of(error) == 404:
                    raise self._missing(shard) from None
                raise

    def _find_snapshot(self) -> Path:
        for filename in dict.fromkeys([self._needed, ADAPTER]):
            try:
                folder = Path(self._download(filename, self._revision)).parent
                self._needed = filename
                return folder
            except errors.EntryNotFoundError as error:
                status = status_of(error)  # object stores answer 403 for what they lack
                if status != 404 and (status != 403 or self._probe(self._revision, ADAPTER)):
                    raise
        # A mirror's bare 404 does not tell which of the three is missing.
        advice = "" if self._needed == ADAPTER else f". {source.NAME_A_MODEL}"
        raise CheckpointError(
            f"{self.name} is not a folder, and the hub has no {self._needed} for it at revision "
            f"{self._revision}. Check the name and the revision{advice}",
            code="model_not_found",
        )

    def _fetch_small_files(self) -> None:
        if self._outage:
            self._check_cached_files(self._outage)
            return
        for template in self._list_templates():
            self._fetch(template)
        for filename in filter(self._is_unknown, (*_OPTIONAL, _TOKENIZER)):
            self._fetch(filename, optional=True)

    def _check_cached_files(self, outage: Exception) -> None:
        """Other programs cache only the files that they need, and a download may have broken off.
        Without these files a model would load, and answer otherwise."""
        is_adapter = self.is_adapter()  # which needs no files of this kind, but may have them
        if is_adapter and not self.find("tokenizer*.json"):
            return
        needed = [_TOKENIZER_CONFIG] if is_adapter else [_TOKENIZER, _TOKENIZER_CONFIG]
        if self.find(source.MODULES):  # it does not generate, and obtains what it needs
            needed = [_TOKENIZER_CONFIG]
        elif self._needed == CONFIG and not is_adapter:
            needed += [GENERATION, ADAPTER_WEIGHTS] if self.find(ADAPTER) else [GENERATION]
        configs = map(self.read_json, (_TOKENIZER_CONFIG, "processor_config.json"))
        has_template = self.find("chat_template.j*") or any(c.get("chat_template") for c in configs)
        if not (has_template or self.find(source.MODULES)):
            needed.append(_TEMPLATES[0])
        if unknown := next(filter(self._is_unknown, needed), None):
            raise self._unknown_offline(outage, unknown)

    def _unknown_offline(self, outage: Exception, filename: str) -> CheckpointError:
        error = self._explain(outage, filename)
        advice = f"If the model has no such file, load its folder, {self.folder}"
        return CheckpointError(f"{error}. {advice}", code=error.code)

    def _is_unknown(self, filename: str) -> bool:
        """Whether the cache has neither the file nor a record of its absence."""
        return self._cached(filename, self.folder.name) is None

    def _list_templates(self) -> list[str]:
        with self._explained("the list of chat templates"):
            try:
                found = hub.list_repo_tree(
                    self.name, "additional_chat_templates", revision=self.folder.name
                )
                return [entry.path for entry in found if entry.path.endswith(".jinja")]
            except Exception as error:
                # No such folder, or no listings; or else the templates came before the tokenizer.
                if status_of(error) in (400, 401, 403, 404, 405, 501):
                    return []
                if (self.folder / _TOKENIZER).exists():
                    return []
                raise

    def _fetch(self, filename: str, *, optional: bool = False) -> None:
        with self._explained(filename):
            try:
                path = self._download(filename, self._pinned)
            except errors.EntryNotFoundError as error:
                # Object stores answer 403 for what they lack, while they go on serving the rest.
                status = status_of(error)
                if optional and (
                    status == 404 or (status == 403 and not self._probe(self._pinned))
                ):
                    self._record_absence(filename, error)
                    return
                raise
        if Path(path) != self.folder / filename:
            raise self._changed()

    def _record_absence(self, filename: str, error: Exception) -> None:
        """In the cache, as the client does where the hub is no bare mirror. A 403 may pass."""
        if status_of(error) != 404:
            return
        record = self.folder.parents[1] / ".no_exist" / self.folder.name / filename
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()

    @functools.cached_property
    def _pinned(self) -> str:
        """The commit, except on a mirror that serves only branches."""
        return self._revision if self._probe(self.folder.name) else self.folder.name

    def _probe(self, revision: str, filename: str | None = None) -> Exception | None:
        """Why the hub does not serve it. A download would hide that, and give what is cached."""
        try:
            self._metadata(filename or self._needed, revision)
        except Exception as error:
            return error
        return None


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error. The client wraps those that it does not recognise."""
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)

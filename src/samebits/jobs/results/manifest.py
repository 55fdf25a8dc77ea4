"""The file beside a job's output that ties it to its input, settings and engines."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import BaseModel, Field, TypeAdapter

from samebits.checkpoint.fingerprint import Fingerprint
from samebits.errors import InvalidRequestError
from samebits.jobs.inputs.dataset import Dataset
from samebits.jobs.inputs.rows import Row
from samebits.jobs.results.used_parts import unused_parts
from samebits.jobs.settings import SETTLED, JobSettings
from samebits.settings import EngineSettings, ModelSettings
from samebits.util.validation import brief

VERSION = 1
_OF_AN_ADAPTER = ("adapter", "tokenizer", "chat_template")


class Writer(Protocol):
    """The engine that would write a job's rows now."""

    fingerprint: Fingerprint
    adapters: dict[str, Fingerprint]  # of those that rows name and that can be used
    in_force: dict[str, Any]  # the sampling settings of a row that has none of its own


class _Header(BaseModel):
    format: Literal["samebits-batch"]
    version: int


@dataclass(frozen=True)
class InputEntry:
    name: str
    sha256: str
    rows: int
    rows_sha256: str | None = None  # of its rows as they are read


@dataclass(frozen=True)
class AdapterEntry:
    fingerprint: str
    parts: dict[str, str]


@dataclass(frozen=True)
class EngineEntry:
    fingerprint: str
    parts: dict[str, str]
    model: str
    settings: dict[str, Any]
    adapters: dict[str, AdapterEntry] = field(default_factory=dict)  # by the rows' names for them
    in_force: dict[str, Any] = field(default_factory=dict)  # sampling settings, with their sources
    release: str = "0.1.0 (commit c3a86e5)"  # of samebits; that one did not name itself

    @property
    def parts_by_fingerprint(self) -> dict[str, dict[str, str]]:
        """The engine's own fingerprint and those of its adapters, each with its parts."""
        adapted = {each.fingerprint: each.parts for each in self.adapters.values()}
        return {self.fingerprint: self.parts} | adapted

    def equals(self, now: Writer) -> bool:
        own = {label: each.fingerprint for label, each in self.adapters.items()}
        return (self.fingerprint, own) == (now.fingerprint, now.adapters)

    def changes(self, now: Writer, unused: Collection[str], labels: Collection[str | None]) -> str:
        """How another engine differs, apart from `unused` parts, for rows with these adapters."""
        found = [engine_changes(self.parts, now.fingerprint.parts, unused)]
        for label in filter(labels.__contains__, self.adapters):
            before = self.adapters[label].parts
            others = {*unused, *before, *now.fingerprint.parts} - ({*_OF_AN_ADAPTER} - {*unused})
            if label not in now.adapters:
                found.append(f"the adapter {label!r} can no longer be used")
            elif changes := engine_changes(before, now.adapters[label].parts, others):
                found.append(f"for {label!r}, {changes}")
        return "; ".join(filter(None, found))


@dataclass
class Manifest:
    input: InputEntry
    settings: JobSettings
    engines: Annotated[list[EngineEntry], Field(min_length=1)]  # the last one writes new rows
    table_sha256: str | None = None  # of the table that was last made from the records
    gold_column: str | None = None

    @classmethod
    def read(cls, output: Path) -> Self | None:
        path = manifest_path(output)
        try:
            content = json.loads(path.read_bytes())
            if (found := _Header.model_validate(content).version) == VERSION:
                manifest = TypeAdapter(cls).validate_python(content)
                beside = {name: content.get(name) for name in SETTLED}
                manifest.settings = replace(manifest.settings, **beside)
                return manifest
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError):
            raise refusal(
                f"{path.name} is damaged, or is not a manifest of samebits. It is left as it is: "
                "move it away, or choose another output"
            ) from None
        raise refusal(
            f"{path.name} has format version {found}, and this release reads version {VERSION}. "
            "Upgrade samebits"
        )

    def write(self, output: Path) -> None:
        content = _Header(format="samebits-batch", version=VERSION).model_dump() | asdict(self)
        # A release refuses a setting that it does not know, and must still be able to replay the
        # rows that it wrote. So what a later one adds stands beside them, or only where it is set.
        content |= {name: content["settings"].pop(name) for name in SETTLED}
        for name in ("date", "choices_column", "sheet", "task"):
            if content["settings"][name] == getattr(JobSettings, name):
                del content["settings"][name]
        with drafted(manifest_path(output)) as draft:
            draft.write_bytes(json.dumps(content, indent=2).encode() + b"\n")

    def check_input(self, dataset: Dataset, output: Path, advice: str = "") -> None:
        if dataset.sha256 != self.input.sha256 and dataset.rows_sha256 != self.input.rows_sha256:
            raise refusal(
                f"the input has changed: {output.name} was made from a {self.input.name} of "
                f"{self.input.rows:,} rows, whose content differs from this {dataset.name} "
                f"of {dataset.count:,} rows. Use the original{advice}",
                code="input_changed",
            )

    def check_settings(self, settings: JobSettings, output: Path, advice: str = "") -> None:
        if changes := "; ".join(changed_values(self.settings.given(), settings.given())):
            raise refusal(
                f"the settings have changed since {output.name} was begun: {changes}. "
                f"Use the same ones{advice}",
                code="settings_changed",
            )

    def check_engine(self, now: Writer, finished: Callable[[], Iterable[Row]], allow: bool) -> str:
        """How the engine differs from the last one, in what the finished rows rely on.

        From then on it is the last engine, so it is the one that the next must agree with.
        """
        if not self.engines or (last := self.engines[-1]).equals(now):
            return ""
        labels = {row.adapter for row in finished()} if last.adapters else ()
        changes = last.changes(now, unused_parts(finished()), labels)
        if changes and last.release != version("samebits"):
            changes += f"; samebits was {last.release} and is {version('samebits')}"
        if changes and not allow:
            raise refusal(
                f"the engine's fingerprint has changed since the job was begun: {changes}. To go "
                "on anyway, pass --allow-new-fingerprint; each record names the engine that "
                "made it",
                code="fingerprint_changed",
            )
        return changes

    def with_arithmetic(self, settings: EngineSettings) -> EngineSettings:
        """A job goes on in the arithmetic that it was in, whatever `auto` would choose here."""
        if settings.arithmetic != "auto" or not self.engines:
            return settings
        parts = self.engines[-1].parts
        is_portable = parts.get("backend") == "cpu" or parts.get("arithmetic") == "portable"
        return replace(settings, arithmetic="portable" if is_portable else "native")

    def add_engine(self, now: Writer, model: str, settings: EngineSettings) -> bool:
        """Make this the engine that writes new rows. False if it already was."""
        if self.engines and self.engines[-1].equals(now):
            return False
        given = {each.name: getattr(settings, each.name) for each in fields(ModelSettings)}
        plain = json.loads(json.dumps(given, default=dict))
        own = {label: AdapterEntry(str(f), dict(f.parts)) for label, f in now.adapters.items()}
        parts, release = dict(now.fingerprint.parts), version("samebits")
        entry = EngineEntry(str(now.fingerprint), parts, model, plain, own, now.in_force, release)
        self.engines.append(entry)
        return True


def manifest_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.manifest.json")


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Where to write a file that is to appear whole or not at all."""
    draft = path.with_name(f".{path.name}.samebits-draft")
    try:
        yield draft
        with draft.open("ab") as stream:
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_page_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):  # a slip must not overwrite results
        raise refusal(f"the page's name must end in .html, and {path.name} does not")


def engine_changes(
    before: Mapping[str, str], now: Mapping[str, str], unused: Collection[str] = ()
) -> str:
    """Empty if the parts of two fingerprints agree, apart from the `unused` ones."""
    used = ({k: v for k, v in parts.items() if k not in unused} for parts in (before, now))
    return "; ".join(changed_values(*used))


def refusal(message: str, code: str = "invalid_output") -> InvalidRequestError:
    return InvalidRequestError(message, param="output", code=code)


def changed_values(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Compared as JSON text, because the order of a schema's properties shapes the answer."""

    def shown(values: Mapping[str, Any], name: str) -> str:
        return brief(values[name]) if name in values else "unset"

    names = [n for n in {**before, **now} if json.dumps(before.get(n)) != json.dumps(now.get(n))]
    return [
        f"{name} differs"
        if shown(before, name) == shown(now, name)
        else f"{name} was {shown(before, name)} and is {shown(now, name)}"
        for name in names
    ]

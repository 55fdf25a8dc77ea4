"""The file beside a job's output that ties it to its input, settings and engines."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from samebits.checkpoint.fingerprint import Fingerprint
from samebits.errors import InvalidRequestError
from samebits.jobs.dataset import Dataset
from samebits.jobs.reliance import unused_parts
from samebits.jobs.rows import Row
from samebits.jobs.settings import JobSettings
from samebits.settings import EngineSettings, ModelSettings
from samebits.util.validation import brief

VERSION = 1


class _Header(BaseModel):
    format: Literal["samebits-batch"]
    version: int


@dataclass(frozen=True)
class InputEntry:
    name: str
    sha256: str
    rows: int


@dataclass(frozen=True)
class EngineEntry:
    fingerprint: str
    parts: dict[str, str]
    model: str
    settings: dict[str, Any]


@dataclass
class Manifest:
    input: InputEntry
    settings: JobSettings
    engines: Annotated[list[EngineEntry], Field(min_length=1)]  # the last one writes new rows
    table_sha256: str | None = None  # of the table that was last made from the records

    @classmethod
    def read(cls, output: Path) -> Self | None:
        path = manifest_path(output)
        try:
            content = json.loads(path.read_bytes())
            if (version := _Header.model_validate(content).version) == VERSION:
                return TypeAdapter(cls).validate_python(content)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError):
            raise refusal(
                f"{path.name} is damaged, or is not a manifest of samebits. It is left as it is: "
                "move it away, or choose another output"
            ) from None
        raise refusal(
            f"{path.name} has format version {version}, and this release reads version {VERSION}. "
            "Upgrade samebits"
        )

    def write(self, output: Path) -> None:
        content = _Header(format="samebits-batch", version=VERSION).model_dump() | asdict(self)
        if self.table_sha256 is None:
            del content["table_sha256"]
        with drafted(manifest_path(output)) as draft:
            draft.write_bytes(json.dumps(content, indent=2).encode() + b"\n")

    def check_input(self, dataset: Dataset, output: Path) -> None:
        if dataset.sha256 != self.input.sha256:
            raise refusal(
                f"the input has changed: {output.name} was made from a {self.input.name} of "
                f"{self.input.rows:,} rows, whose content differs from this {dataset.path.name} "
                f"of {dataset.count:,} rows. Use the original, or choose another output",
                code="input_changed",
            )

    def check_settings(self, settings: JobSettings, output: Path) -> None:
        if changes := "; ".join(changed_values(self.settings.given(), settings.given())):
            raise refusal(
                f"the settings have changed since {output.name} was begun: {changes}. "
                "Use the same ones, or choose another output",
                code="settings_changed",
            )

    def check_engine(self, fingerprint: Fingerprint, finished: Iterable[Row]) -> None:
        """An engine may take over if it differs only in what no finished row relies on.

        From then on it is the last engine, so it is the one that the next must agree with.
        """
        if not self.engines or self.engines[-1].fingerprint == fingerprint:
            return
        before = self.engines[-1].parts
        if changes := engine_changes(before, fingerprint.parts, unused_parts(finished)):
            raise refusal(
                f"the engine's fingerprint has changed since the job was begun: {changes}. To go "
                "on anyway, pass --allow-new-fingerprint; each record names the engine that "
                "made it",
                code="fingerprint_changed",
            )

    def with_arithmetic(self, settings: EngineSettings) -> EngineSettings:
        """A job goes on in the arithmetic that it was in, whatever `auto` would choose here."""
        if settings.arithmetic != "auto" or not self.engines:
            return settings
        parts = self.engines[-1].parts
        is_portable = parts.get("backend") == "cpu" or parts.get("arithmetic") == "portable"
        return replace(settings, arithmetic="portable" if is_portable else "native")

    def add_engine(self, fingerprint: Fingerprint, model: str, settings: EngineSettings) -> bool:
        """Make this the engine that writes new rows. False if it already was."""
        if self.engines and self.engines[-1].fingerprint == fingerprint:
            return False
        given = {each.name: getattr(settings, each.name) for each in fields(ModelSettings)}
        plain = json.loads(json.dumps(given, default=dict))
        self.engines.append(EngineEntry(str(fingerprint), dict(fingerprint.parts), model, plain))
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

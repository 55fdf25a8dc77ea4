"""The file beside a job's output that ties it to its input, settings and engines."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from samebits.checkpoint.fingerprint import Fingerprint
from samebits.checks import brief
from samebits.errors import InvalidRequestError
from samebits.jobs.dataset import Dataset
from samebits.jobs.settings import JobSettings
from samebits.settings import EngineSettings

FORMAT = "samebits-batch"
VERSION = 1
RESULT_SETTINGS = ("dtype", "max_model_len", "mm_processor_kwargs")
"""The engine settings that enter the fingerprint."""


@dataclass(frozen=True)
class EngineEntry:
    fingerprint: str
    parts: dict[str, str]
    model: str
    settings: dict[str, Any]


@dataclass
class Manifest:
    input: dict[str, Any]
    settings: JobSettings
    engines: list[EngineEntry] = field(default_factory=list)  # the last one writes new rows

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        facts = {"name": dataset.path.name, "sha256": dataset.sha256, "rows": dataset.count}
        return cls(facts, dataset.settings)

    @classmethod
    def read(cls, output: Path) -> Self | None:
        path = manifest_path(output)
        try:
            content = json.loads(path.read_bytes())
            if content["format"] != FORMAT:
                raise ValueError
            if content["version"] == VERSION:
                engines = [EngineEntry(**entry) for entry in content["engines"]]
                facts = {name: content["input"][name] for name in ("name", "sha256", "rows")}
                if not engines:
                    raise ValueError
                return cls(facts, JobSettings(**content["settings"]), engines)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, KeyError):
            raise refusal(
                f"{path.name} is damaged, or is not a manifest of samebits. It is left as it is: "
                "move it away, or choose another output"
            ) from None
        raise refusal(
            f"{path.name} has format version {brief(content['version'])}, and this release reads "
            f"version {VERSION}. Upgrade samebits"
        )

    def write(self, output: Path) -> None:
        """Whole or not at all."""
        path = manifest_path(output)
        draft = path.with_name(f".{path.name}.samebits-draft")
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        try:
            with draft.open("wb") as stream:
                stream.write(json.dumps(content, indent=2).encode() + b"\n")
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def check_input(self, dataset: Dataset, output: Path) -> None:
        if dataset.sha256 != self.input["sha256"]:
            raise refusal(
                f"the input has changed: {output.name} was made from a {self.input['name']} of "
                f"{self.input['rows']:,} rows, whose content differs from this {dataset.path.name} "
                f"of {dataset.count:,} rows. Use the original, or choose another output",
                code="input_changed",
            )

    def check_settings(self, settings: JobSettings, output: Path) -> None:
        if changes := _changes(self.settings.given(), settings.given()):
            raise refusal(
                f"the settings have changed since {output.name} was begun: {changes}. "
                "Use the same ones, or choose another output",
                code="settings_changed",
            )

    def admit(
        self, fingerprint: Fingerprint, model: str, settings: EngineSettings, may_differ: bool
    ) -> bool:
        """Make this the engine that writes new rows. False if it already was."""
        if self.engines and self.engines[-1].fingerprint == fingerprint:
            return False
        if self.engines and not may_differ:
            raise refusal(
                "the engine's fingerprint has changed since the job was begun: "
                f"{engine_changes(self.engines[-1].parts, fingerprint.parts)}. To go on anyway, "
                "pass --allow-new-fingerprint; each record names the engine that made it",
                code="fingerprint_changed",
            )
        given = {name: getattr(settings, name) for name in ("revision", *RESULT_SETTINGS)}
        plain = json.loads(json.dumps(given, default=dict))
        self.engines.append(EngineEntry(str(fingerprint), dict(fingerprint.parts), model, plain))
        return True


def manifest_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.manifest.json")


def engine_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    return _changes(before, now) or "no part differs"


def refusal(message: str, code: str = "invalid_output") -> InvalidRequestError:
    return InvalidRequestError(message, param="output", code=code)


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Compared as JSON text, because the order of a schema's properties shapes the answer."""

    def shown(values: Mapping[str, Any], name: str) -> str:
        return brief(values[name]) if name in values else "unset"

    names = [n for n in {**before, **now} if json.dumps(before.get(n)) != json.dumps(now.get(n))]
    return "; ".join(
        f"{name} differs"
        if shown(before, name) == shown(now, name)
        else f"{name} was {shown(before, name)} and is {shown(now, name)}"
        for name in names
    )

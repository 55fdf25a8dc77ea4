from dataclasses import dataclass

import pytest

from samebits.cli import main


@dataclass
class Checked:
    status: int
    out: str
    err: str

    @property
    def table(self):
        """By run: the columns how, same, token, gap and result."""
        body = self.out.split("─\n")[1].split("\n\n")[0]
        rows = [line.split() for line in body.splitlines()]
        names = ("same", "token", "gap", "result")
        return {
            row[0]: {"how": " ".join(row[1:-4]), **dict(zip(names, row[-4:], strict=True))}
            for row in rows
        }

    @property
    def results(self):
        return {run: row["result"] for run, row in self.table.items()}


@pytest.fixture
def check(capsys, monkeypatch):
    """Runs `samebits check` with these arguments."""
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "SAMEBITS_CHECK_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["check", *map(str, arguments)])
        return Checked(stop.value.code, *capsys.readouterr())

    return run

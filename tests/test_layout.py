"""The code and the docs that describe it agree."""

import ast
import re
from pathlib import Path

from scripts import settings_page

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "src" / "samebits"


def layers():
    """Each top-level entry's row in the table of docs/architecture.md."""
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    places = re.findall(r"^\| (`.*?) \|", text.partition("\n## ")[0], re.MULTILINE)
    return {
        name: row for row, cell in enumerate(places) for name in re.findall(r"`(\w+)[./]", cell)
    }


def imported_entries(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("samebits."))


def test_the_architecture_page_names_every_top_level_entry():
    entries = {
        path.relative_to(SOURCE).parts[0].removesuffix(".py") for path in SOURCE.rglob("*.py")
    }
    assert set(layers()) == entries


def test_imports_point_down_its_table():
    rows = layers()
    upwards = [
        f"{path.relative_to(SOURCE)} imports {other}"
        for path in SOURCE.rglob("*.py")
        for own in [path.relative_to(SOURCE).parts[0].removesuffix(".py")]
        for other in imported_entries(path)
        if other != own and rows[other] <= rows[own]
    ]
    assert upwards == []


def test_the_settings_page_is_up_to_date():
    stored = settings_page.PAGE.read_text(encoding="utf-8")
    assert stored == settings_page.page(), "run python scripts/settings_page.py"

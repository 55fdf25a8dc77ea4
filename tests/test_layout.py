"""The code and the docs that describe it agree."""

import ast
import graphlib
import re
from pathlib import Path

from samebits.families import ARCHITECTURES
from scripts import settings_page

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "src" / "samebits"
NOT_FAMILIES = re.compile(
    r"llama\.cpp|llama-export-lora|(?i:ollama)"  # other programs
    r"|sentence_bert_config|sbert_ce_"  # what sentence-transformers saves for any model
    r"|^_?llama3(_scaling)?$|llama_4_scaling_beta"  # kinds of rope, which several families use
    r"|^llama$|'llama'"  # GGUF's word for SentencePiece
    r"|(HuggingFaceTB|bartowski)/\S+"  # examples in messages
)


def layers():
    """Each top-level entry's row in the table of docs/architecture.md."""
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    places = re.findall(r"^\| (`.*?) \|", text.partition("\n## ")[0], re.MULTILINE)
    return {
        name: row for row, cell in enumerate(places) for name in re.findall(r"`(\w+)[./]", cell)
    }


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.startswith("samebits."))


def imported_entries(path):
    return (name.split(".")[1] for name in imported_names(path))


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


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


def test_no_imports_form_a_circle():
    """Those inside functions count too."""
    modules = {module_name(path): path for path in SOURCE.rglob("*.py")}
    graph = {
        own: {n if n in modules else n.rpartition(".")[0] for n in imported_names(path)} - {own}
        for own, path in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(modules)


def test_only_families_name_a_family():
    """In code, that is. A comment may give one as its reason."""
    folders = [path.name for path in (SOURCE / "families").iterdir() if path.is_dir()]
    stems = {re.match(r"[a-z]*(_oss)?", name)[0] for name in [*folders, *ARCHITECTURES]} - {""}
    assert {"llama", "qwen", "gemma", "ministral"} <= stems
    found = [
        f"{path.relative_to(SOURCE)}: {word}"
        for path in SOURCE.rglob("*.py")
        if not path.is_relative_to(SOURCE / "families")
        for word in words_of_code(path)
        if any(stem in NOT_FAMILIES.sub("", word).lower() for stem in stems)
    ]
    assert found == []


def words_of_code(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if not (isinstance(node, ast.Constant) and node in docstrings):
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def test_the_settings_page_is_up_to_date():
    stored = settings_page.PAGE.read_text(encoding="utf-8")
    assert stored == settings_page.page(), "run python scripts/settings_page.py"

import functools
from pathlib import Path

import pytest

from samebits import LLM
from samebits.util import machine

pytest.register_assert_rewrite("tests.support")

_PUBLISHED = Path(__file__).resolve().parents[2] / "shared" / "published"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the suites marked slow.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True)
def own_mapped_weights(monkeypatch):
    """Those of models that other tests keep open must not count against a made-up machine."""
    monkeypatch.setattr(machine, "_mapped", type(machine._mapped)())


@pytest.fixture(scope="session", autouse=True)
def no_ollama_store(tmp_path_factory):
    """What this machine's Ollama has stored must not change what a name means."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.getbasetemp() / "no-ollama"))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of a tiny checkpoint. Copy it before changing it."""

    @functools.cache
    def folder(name):
        from tests.support.checkpoints import make_checkpoint
        from tests.support.readers import READERS, make_reader

        make = make_reader if name in READERS else make_checkpoint
        return make(name, tmp_path_factory.mktemp(name))

    return folder


@pytest.fixture(scope="session")
def llms(tiny):
    """`llms(tiny name or hub id, **settings)` is an `LLM` that tests share, and must not close."""
    opened = {}

    def llm(name, **settings):
        key = repr((name, sorted(settings.items())))
        if key not in opened:
            opened[key] = LLM(name if "/" in name else tiny(name), **{"device": "cpu"} | settings)
        return opened[key]

    yield llm
    for each in opened.values():
        each.close()


@pytest.fixture(scope="session")
def published():
    if not _PUBLISHED.is_dir():
        pytest.skip("needs the gated models' configs and templates in ../shared/published")
    return _PUBLISHED

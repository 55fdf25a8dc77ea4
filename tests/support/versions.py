"""Another version of a library, as far as a fingerprint can tell."""

import pytest


@pytest.fixture
def report_version(tmp_path_factory, monkeypatch):
    """`report_version(library, version)` changes what `importlib.metadata` finds."""

    def report(library, version):
        folder = tmp_path_factory.mktemp("metadata") / f"{library}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {library}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)

    return report

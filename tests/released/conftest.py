import functools

import pytest

from tests.released.cases import LIBRARIES
from tests.released.checkpoints import recorded, write_checkpoint
from tests.support.versions import report_version

__all__ = ["report_version"]


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """`frozen(name)` is the folder of the checkpoint that the release was run on."""
    parent = tmp_path_factory.mktemp("frozen")
    return functools.cache(lambda name: write_checkpoint(name, parent / name))


@pytest.fixture
def released_libraries(report_version):
    """A fingerprint holds three libraries' versions, so these report the recorded ones.

    The installed libraries still do the work, and must give the recorded bits.
    """
    parts = recorded("answers")["llama"]["auto"]["parts"]
    for library in LIBRARIES:
        report_version(library, parts[library])

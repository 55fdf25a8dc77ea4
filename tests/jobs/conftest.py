import pytest

from tests.jobs.files import MIXED, run, write_mixed_job
from tests.support.versions import report_version

__all__ = ["report_version"]


@pytest.fixture(scope="session")
def mixed_job(llms, tmp_path_factory):
    """The input of the 200-row job, and the bytes that a straight run writes."""
    folder = tmp_path_factory.mktemp("mixed")
    source = write_mixed_job(folder)
    summary = run(llms("mllama"), source, folder / "out.jsonl", MIXED)
    assert summary.errors == {"invalid_row": 2, "invalid_image": 2}
    return source, (folder / "out.jsonl").read_bytes()


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"

"""Today's code gives the release's bits, and takes up its batch jobs."""

import shutil
from pathlib import Path

import pytest

from tests.released import cases, later
from tests.released.checkpoints import ARCHITECTURES, RECORDED, recorded

pytestmark = pytest.mark.usefixtures("released_libraries")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RECORDED / "jobs", tmp_path / "jobs")


def output(folder, job, stage):
    return folder / f"{Path(job).stem}.{stage}.jsonl"


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_digests_and_fingerprints_match(frozen, name, dtype):
    assert cases.answers(frozen(name), dtype) == recorded("answers")[name][dtype]


@pytest.mark.parametrize("case", later.CASES)
def test_so_do_those_of_later_families_and_adapters(case, tmp_path):
    assert later.answers(case, tmp_path) == recorded("later_answers")[case]


@pytest.mark.parametrize("stage", ["unbegun", "half", "finished"])
@pytest.mark.parametrize("job", cases.JOBS)
def test_a_job_ends_with_the_released_bytes(frozen, folder, job, stage):
    expected, target = output(folder, job, "finished").read_bytes(), output(folder, job, stage)
    status = cases.batch(job, frozen(cases.JOBS[job][0]), folder / job, target)
    assert target.read_bytes().splitlines(keepends=True) == expected.splitlines(keepends=True)
    assert status == (1 if b'"error": {' in expected else 0)


@pytest.mark.parametrize("stage", ["half", "finished"])
@pytest.mark.parametrize("job", cases.JOBS)
def test_a_job_replays(frozen, folder, job, stage):
    model, target = frozen(cases.JOBS[job][0]), output(folder, job, stage)
    rows = len(target.read_bytes().splitlines())
    files = ("-i", folder / job, "-o", target)
    status, report = cases.command("replay", model, *files, "--device", "cpu")
    assert f"Replayed {rows} of {rows} rows: all match." in report
    assert "not the job's" not in report
    assert status == 0

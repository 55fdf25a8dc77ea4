"""`Predictor` on the batches that Ray would hand it. No cluster runs."""

import datetime

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from ray.data.block import BlockAccessor
from ray.data.extensions import ArrowTensorArray

from samebits.ray import Predictor
from tests.jobs.files import SAMPLED, UNEVEN, records, run, write_rows
from tests.support import pictures

FORMATS = ["pyarrow", "numpy", "pandas"]


@pytest.fixture(scope="module")
def rater(tiny):
    return Predictor(tiny("mllama"), SAMPLED, template="Rated {stars}", device="cpu")


def answers(predictor, table, batch_format):
    """Each row's digest, or else its error."""
    result = predictor(BlockAccessor.for_block(table).to_batch_format(batch_format))
    if batch_format == "pyarrow":
        assert result.select(table.column_names) == table
        result = result.select(["digest", "error"]).to_pydict()
    return [
        error or digest for digest, error in zip(result["digest"], result["error"], strict=True)
    ]


def alone_in_a_job(llm, folder, table):
    pyarrow.parquet.write_table(table.slice(0, 1), folder / "in.parquet")
    run(llm, folder / "in.parquet", folder / "out.jsonl", template="Rated {stars}")
    [record] = records(folder / "out.jsonl")
    assert record["error"] is None
    return record["digest"]


STARS = {
    "integers": [3, 4],
    "floats": [3.0, 4.0],
    "floats and a null": [3.0, 4.5, None],
    "flags and a null": [True, None],
    "dates and a null": [datetime.date(2024, 1, 2), None],
    "nanoseconds": pyarrow.array([1_700_000_000_123_456_789, None], pyarrow.timestamp("ns")),
    "whole seconds": pyarrow.array([1_700_000_000 * 10**9, 1], pyarrow.timestamp("ns")),
    "structs": [{"food": "good"}, {"wine": "poor"}],
    "maps": pyarrow.array([{"food": 3}], pyarrow.map_(pyarrow.string(), pyarrow.int64())),
}
BESIDE_A_NULL = {
    "integer": [3, None],
    "float": [3.0, None],
    "struct": [{"food": 3}, {"wine": 4}],
    "list": [[3], [None]],
}


def rated(stars):
    return pyarrow.table({"id": [7, None, 9][: len(stars)], "stars": stars})


@pytest.mark.parametrize("name", STARS)
def test_a_value_fills_a_template_as_in_a_job(rater, llms, tmp_path, name):
    table = rated(STARS[name])
    expected = alone_in_a_job(llms("mllama"), tmp_path, table)
    assert [answers(rater, table, form)[0] for form in FORMATS] == [expected] * 3


@pytest.mark.parametrize("name", BESIDE_A_NULL)
def test_a_whole_number_beside_a_null_needs_arrow(rater, llms, tmp_path, name):
    """NumPy gets the same array for 3 and for 3.0 there, so either guess would be wrong for one."""
    table = rated(BESIDE_A_NULL[name])
    assert answers(rater, table, "pyarrow")[0] == alone_in_a_job(llms("mllama"), tmp_path, table)
    assert 'Pass batch_format="pyarrow"' in answers(rater, table, "numpy")[0]


def test_an_id_that_a_float_cannot_hold_is_refused(rater):
    table = pyarrow.table({"id": [2**53 + 1, None], "stars": ["one", "two"]})
    assert 'Pass batch_format="pyarrow"' in answers(rater, table, "numpy")[0]


def test_uneven_rows_get_the_digests_of_a_job(tiny, llms, source, target):
    run(llms("llama"), write_rows(source, UNEVEN), target)
    expected = [record["digest"] for record in records(target)]
    predictor = Predictor(tiny("llama"), SAMPLED, device="cpu")
    table = pyarrow.Table.from_struct_array(pyarrow.array(UNEVEN))
    assert answers(predictor, table, "pyarrow") == expected
    refused = {"count", "optional"}
    for row, found, digest in zip(
        UNEVEN, answers(predictor, table, "numpy"), expected, strict=True
    ):
        assert "pyarrow" in found if row["id"] in refused else found == digest


def test_pixel_arrays_are_images_in_every_format(rater):
    pixels = ArrowTensorArray.from_numpy(np.stack([pictures.noise(30, 20, s) for s in (1, 2)]))
    table = pyarrow.table({"stars": [3, 3], "image": pixels})
    first, second = answers(rater, table, "numpy")
    assert first != second
    assert answers(rater, table, "pyarrow") == [first, second]

"""Jobs and commands of models that embed, score or classify."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from samebits import InvalidRequestError, PoolingParams, SamplingParams, run_batch
from samebits.ray import Predictor
from tests.jobs.files import records, write_rows
from tests.released.cases import command
from tests.support.readers import TEXTS, values

ROWS = [{"id": f"r{n}", "text": text} for n, text in enumerate([*TEXTS, "", "x" * 500])]
CPU = ("--device", "cpu")


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "in.jsonl", ROWS)


def test_a_job_resumes_to_the_same_bytes_with_vectors_in_parquet(llms, tiny, source, tmp_path):
    llm, whole, halves = llms("bert-embed"), tmp_path / "a.parquet", tmp_path / "b.parquet"
    summary = run_batch(llm, source, whole)
    assert summary.errors == {"invalid_row": 1, "context_length_exceeded": 1}
    job = (tiny("bert-embed"), "-i", source, "-o", halves, *CPU)
    assert command("embed", *job, "--limit", 2)[0] == 0
    assert command("batch", *job)[0] == 1
    assert halves.read_bytes() == whole.read_bytes()
    table = pyarrow.parquet.read_table(whole)
    assert table.schema.field("embedding").type.value_type == pyarrow.float32()
    assert table["embedding"].to_pylist() == [*values(llm.embed(TEXTS)).tolist(), None, None]
    assert table["input.text"].to_pylist() == [row["text"] for row in ROWS]
    assert command("replay", *job)[0] == 0
    with pytest.raises(InvalidRequestError, match=r"settings have changed.*dimensions"):
        run_batch(llm, source, whole, PoolingParams(dimensions=3))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx", "parquet"])
@pytest.mark.parametrize("name", ["bert-embed", "bert-score", "bert-classify"])
def test_diff_compares_values(llms, tmp_path, name, suffix):
    rows = [row | {"query": "Hi", "score": 1, "label": "a", "embedding": "b"} for row in ROWS]
    source = write_rows(tmp_path / "in.jsonl", rows)
    first, same, other = (
        tmp_path / f"{n}.{s}" for n, s in zip("abc", ["jsonl", suffix, suffix], strict=True)
    )
    for target, settings in {first: {}, same: {}, other: {"dtype": "float32"}}.items():
        run_batch(llms(name, **settings), source, target)
    assert command("diff", first, same)[0] == 0
    status, printed = command("diff", first, other)
    assert (status, "other bits" in printed, "input's" in printed) == (1, True, False)


def test_scores_and_labels_get_columns(llms, tmp_path):
    (source := tmp_path / "in.csv").write_text("Pairs\n\nQuery;Document\nHi;bread\nHo;=1+1\n")

    def table(name, **options):
        run_batch(llms(name), source, tmp_path / f"{name}.csv", **options)
        with (tmp_path / f"{name}.csv").open(encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    scores = values(llms("bert-score").score(["Hi", "Ho"], ["bread", "=1+1"]))
    assert [float(row["score"]) for row in table("bert-score")] == scores.tolist()
    wanted = llms("bert-classify").classify("Hi, bread")[0].outputs
    row = table("bert-classify", template="{query}, {document}")[0]
    assert (row["label"], float(row["probs.LABEL_2"])) == (wanted.label, wanted.probs[2])


def test_a_job_cuts_only_when_asked_and_says_so(tiny, source, tmp_path):
    job = (tiny("bert-embed"), "-i", source, "-o", tmp_path / "out.jsonl", *CPU)
    command("batch", *job, "--truncate-prompt-tokens", -1)
    cuts = [record.get("truncated_tokens") for record in records(tmp_path / "out.jsonl")]
    assert cuts == [None] * 5 + [118]


@pytest.mark.parametrize(
    ("name", "row", "arguments", "message"),
    [
        ("bert-embed", {"body": "a"}, {}, "no column 'text'"),
        ("bert-embed", {"text": "a", "prompt": "b"}, {}, "both 'text' and 'prompt'"),
        ("bert-score", {"text": "a"}, {}, "no column 'query'"),
        ("bert-embed", {"text": "a"}, {"system": "Hi"}, "system is only for a model that gen"),
        ("bert-embed", {"text": "a"}, {"sampling_params": SamplingParams(n=2)}, "n is only"),
        ("bert-embed", {"text": "a"}, {"sampling_params": PoolingParams(dimensions=99)}, "gives"),
        ("llama", {"text": "a"}, {"sampling_params": PoolingParams()}, "cannot embed"),
    ],
)
def test_a_job_that_could_not_work_is_refused(llms, tmp_path, name, row, arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        run_batch(
            llms(name),
            write_rows(tmp_path / "in.jsonl", [row]),
            tmp_path / "out.jsonl",
            **arguments,
        )


def test_openais_batch_format(llms, tmp_path):
    body = {"model": "m", "input": TEXTS[:2], "encoding_format": "base64"}
    source = write_rows(
        tmp_path / "in.jsonl", [{"custom_id": "a", "url": "/v1/embeddings", "body": body}]
    )
    run_batch(llms("bert-embed"), source, tmp_path / "out.parquet")
    found = pyarrow.parquet.read_table(tmp_path / "out.parquet")["embedding"].to_pylist()
    assert found == values(llms("bert-embed").embed(TEXTS[:2])).tolist()


def test_a_predictor_adds_a_column_of_vectors(llms, tiny):
    predictor = Predictor(tiny("bert-embed"), PoolingParams(dimensions=5), device="cpu")
    table = pyarrow.Table.from_pylist(ROWS)
    wanted = [*values(llms("bert-embed").embed(TEXTS, dimensions=5)), *[[np.nan] * 5] * 2]
    np.testing.assert_array_equal(predictor(table)["embedding"].to_pylist(), wanted)
    columns = predictor({"text": np.array([row["text"] for row in ROWS], object)})
    np.testing.assert_array_equal(columns["embedding"], wanted)
    assert list(map(bool, columns["error"])) == [False] * 4 + [True] * 2


def test_embed_prints_a_record_for_each_text(llms, tiny):
    status, printed = command("embed", tiny("bert-embed"), *TEXTS, "--dimensions", 4, *CPU)
    found = [json.loads(line)["embedding"] for line in printed.splitlines()]
    assert (status, found) == (0, values(llms("bert-embed").embed(TEXTS, dimensions=4)).tolist())
    assert (
        command("embed", tiny("bert-embed"))[0] == command("chat", tiny("bert-embed"), *CPU)[0] == 2
    )


@pytest.mark.parametrize("name", ["bert-embed", "qwen3-score"])
def test_check(tiny, source, name):
    for more in ([], ["--input", source, "--limit", 4]):
        status, printed = command("check", tiny(name), *more, *CPU)
        assert (status, "have the same values" in printed) == (0, True)

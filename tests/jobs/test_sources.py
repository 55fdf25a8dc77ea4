"""Data as people have it: in memory, in a workbook, or as a folder of images."""

import datetime
import time

import datasets
import numpy as np
import openpyxl
import pandas
import polars
import pyarrow
import pytest

from samebits import InvalidRequestError
from tests.jobs.files import records, run, write_rows
from tests.released.cases import command
from tests.support.pictures import noise

ROWS = [{"id": "a", "prompt": "Hi", "stars": 3}, {"id": "b", "prompt": "Café", "stars": None}]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "make",
    [
        list,
        lambda rows: [row | {"stars": row["stars"] and np.int64(3)} for row in rows],
        lambda rows: pandas.DataFrame(rows, index=[7, 3]).convert_dtypes(),
        lambda rows: pandas.DataFrame(rows).convert_dtypes().set_index("id"),
        polars.DataFrame,
        pyarrow.Table.from_pylist,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([1, 0]),
    ],
)
def test_data_in_memory_gives_a_files_records_and_resumes(llms, source, target, tmp_path, make):
    run(llms("llama"), write_rows(source, ROWS), tmp_path / "file.jsonl")
    run(llms("llama"), make(ROWS), target, limit=1)
    summary = run(llms("llama"), make(ROWS), target)
    assert (summary.computed_rows, target.read_bytes()) == (
        1,
        (tmp_path / "file.jsonl").read_bytes(),
    )
    frame = summary.to_pandas()
    assert frame[["id", "prompt", "text"]].values.tolist() == [
        [r["id"], r["input"]["prompt"], r["text"]] for r in records(target)
    ]
    with pytest.raises(InvalidRequestError, match="input has changed"):
        run(llms("llama"), make(ROWS[::-1]), target)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": ["a"]}, "not a dict"),
        (iter(["a"]), "not a list_iterator"),
        (pandas.Series(["a"]), "not a Series"),
        (pandas.DataFrame({"prompt": ["a", 1]}), "one type"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "one split"),
        ([], "no rows"),
    ],
)
def test_other_data_is_refused(llms, target, given, message):
    with pytest.raises(InvalidRequestError, match=message):
        run(llms("llama"), given, target)


def test_images_come_from_a_folder_a_pattern_or_memory(llms, tmp_path):
    folder, names = tmp_path / "photos [1]", ["cats/b.PNG", "cats/é.png", "dogs/a.png"]
    for seed, name in enumerate([*names, ".thumbnails/x.png"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise(9, 7, seed).save(folder / name)
    (folder / "notes.txt").write_text("not an image")

    def answers(given, name):
        run(llms("mllama"), given, tmp_path / name, template="What is this?")
        return {record["id"]: record["digest"] for record in records(tmp_path / name)}

    whole = answers(folder, "folder.jsonl")
    assert list(whole) == names and len(set(whole.values())) == 3
    assert records(tmp_path / "folder.jsonl")[2]["input"] == {"image": names[2], "folder": "dogs"}
    assert answers(folder / "c*" / "*", "pattern.jsonl") == {
        name: whole[name] for name in names[:2]
    }
    for _ in range(2):  # the second run resumes
        rows = [{"id": name, "image": noise(9, 7, seed)} for seed, name in enumerate(names)]
        assert answers(rows, "memory.jsonl") == whole
    with pytest.raises(InvalidRequestError, match="has no images"):
        answers(folder / "*.txt", "none.jsonl")


def test_a_workbook_reads_as_its_csv_does(llms, target, tmp_path):
    header = [None, " ID ", "Prompt", "Day", "Sure", "Price"]
    first = [None, 7, "Two\nlines", datetime.date(2026, 1, 2), True, 1.5]
    table = [["Prompt"], [], header, first, [], header, [None, "007", 12]]
    book = workbook(
        tmp_path / "in.xlsx", notes=[["Read me"]], hidden=[["prompt"], ["x"]], data=table
    )
    (text := tmp_path / "in.csv").write_text(
        'ID,Prompt,Day,Sure,Price\n7,"Two\nlines",2026-01-02,TRUE,1.5\n007,12\n'
    )
    run(llms("llama"), book, target)
    run(llms("llama"), text, tmp_path / "text.jsonl")
    assert target.read_bytes() == (tmp_path / "text.jsonl").read_bytes()


def test_a_workbook_that_is_ambiguous_or_broken_is_refused(llms, target, tmp_path):
    book = workbook(tmp_path / "in.xlsx", May=[["prompt"], ["a"]], June=[["prompt"], ["b"]])
    twice = workbook(tmp_path / "twice.xlsx", data=[["prompt", "Prompt"], ["a", "b"]])
    (torn := tmp_path / "torn.xlsx").write_bytes(book.read_bytes()[:999])
    for source, sheet, message in [
        (book, None, r"'May', 'June' .* --sheet"),
        (book, "July", "no sheet 'July'"),
        (twice, None, "one column twice"),
        (torn, None, "no workbook that can be read"),
        (workbook(tmp_path / "empty.xlsx"), None, "no rows"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            run(llms("llama"), source, target, sheet=sheet)
    run(llms("llama"), book, target, sheet="june")
    assert records(target)[0]["input"] == {"prompt": "b"}


def test_a_workbook_of_results_keeps_text_as_text(
    llms, tiny, source, tmp_path, monkeypatch, capsys
):
    texts = ["=1+1", "{=A1}", "007", "http://a.example", "<r><t>x</t></r>", "<r>&</r>", " a\nb "]
    rows = [{"prompt": "Hi", "=note": text, "share": 0.1 + 0.2} for text in [*texts, "😀" * 20_000]]
    run(llms("llama"), write_rows(source, rows), first := tmp_path / "a.xlsx", use_tqdm=True)
    assert "1 cell cut to Excel's" in capsys.readouterr().err
    header, *cells = openpyxl.load_workbook(first).active
    notes = [row[[cell.value for cell in header].index("=note")] for row in cells]
    assert [(c.value, c.data_type) for c in notes] == [(t, "s") for t in [*texts, "😀" * 16_383]]
    later = time.time() + 10**6
    monkeypatch.setattr(time, "time", lambda: later)
    run(llms("llama"), source, second := tmp_path / "b.xlsx")
    assert first.read_bytes() == second.read_bytes()
    book = openpyxl.load_workbook(second)
    book.active["B3"] = "edited"
    book.save(second)
    status, printed = command("replay", "-o", second, "--device", "cpu")
    assert (status, printed.count("the table was edited"), "line 3" in printed) == (1, 1, True)


def test_replay_finds_the_model_and_the_input_and_takes_other_line_ends(tiny, tmp_path):
    (source := tmp_path / "in.csv").write_bytes(b'prompt\r\n"a\nb"\r\nc\r\n')
    run(tiny("llama"), source, tmp_path / "out.csv", device="cpu")
    for content, status in [(b'prompt\n"a\nb"\nc', 0), (b'prompt\n"a b"\nc', 2)]:
        source.write_bytes(content)
        assert command("replay", "-o", tmp_path / "out.csv", "--device", "cpu")[0] == status

"""Files as people save them read as clean ones do, or are refused with the cause."""

import json
import tracemalloc

import pytest

from samebits import InvalidRequestError
from samebits.jobs.inputs.dataset import Dataset
from samebits.jobs.inputs.readers import json_rows, text
from samebits.jobs.settings import JobSettings
from tests.jobs.files import cli, numbered, write_rows

ROWS = [("007", "Café, “thé”; tea"), ("8", 'Two\nlines and a "quote"'), ("x", "Plain")]
OBJECTS = [{"id": row_id, "prompt": prompt} for row_id, prompt in ROWS]
CSV = 'id,prompt\n007,"Café, “thé”; tea"\n8,"Two\nlines and a ""quote"""\nx,Plain\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def separated(separator):
    return (
        CSV.replace(',"', f'{separator}"')
        .replace(",p", f"{separator}p")
        .replace(",P", f"{separator}P")
    )


@pytest.fixture
def read(tmp_path):
    """Each row's id, and its prompt or else the line of its error."""

    def rows(name, content, **settings):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        dataset = Dataset(path, JobSettings(**settings))
        found = [dataset.row(*pair) for pair in dataset.entries()]
        return [
            (row.id, row.line if row.error else row.messages[-1]["content"][-1]) for row in found
        ]

    return rows


SAVED = {
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf-16.csv": CSV.encode("utf-16"),
    "utf-16-unmarked.csv": CSV.encode("utf-16-be"),
    "utf-16-unmarked-title.csv": ("問題\n" + CSV).encode("utf-16-le"),
    "utf-32.csv": CSV.encode("utf-32"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": separated(";"),
    "tabs.csv": separated("\t"),
    "excel-unicode.txt": separated("\t").encode("utf-16"),
    "commas.tsv": CSV,
    "padded.csv": separated(", "),
    "header.CSV": CSV.replace("id,prompt", " ID ,Prompt\xa0"),
    "blank-rows.csv": "\n" + CSV.replace("x,", "\n,\n  \nx,") + ",\n",
    "title.csv": 'Prompts, for "May\nExported today,\n\n' + CSV,
    "sep-line.csv": "sep=;\n" + separated(";"),
    "trailing-separator.csv": CSV.replace("prompt\n", "prompt,\n").replace("Plain", "Plain,"),
    "spaces-after-quotes.csv": CSV.replace('"\n', '"  \n'),
    "joined.csv": CSV.replace("x,", "\ufeffid,prompt\nx,"),
    "no-final-newline.csv": CSV.rstrip(),
    "bom.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": JSONL.encode("utf-16"),
    "keys.jsonl": JSONL.replace('"prompt"', '"Prompt "'),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.json": f"```json\n{json.dumps(OBJECTS, indent=2)}\n```",
    "remarks.jsonl": "// exported today\n"
    + JSONL.replace("}\n", ",}\n", 1).replace('"}\n', '"},\n'),
    "typed.jsonl": JSONL.replace("}\n", ', "tags": ["a",],}\n'),
    "wide-title.csv": "Exported,today\n" + CSV,
    "lines.json": JSONL,
    "lines": JSONL,
    "array.jsonl": json.dumps(OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=2),
    "trailing-comma.json": json.dumps(OBJECTS)[:-1] + ",]",
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_as_a_clean_one(read, name):
    assert read(name, SAVED[name]) == ROWS


@pytest.mark.parametrize("piece", [1, 2, 7])
def test_an_array_is_read_in_pieces(read, monkeypatch, piece):
    for module in (json_rows, text):
        monkeypatch.setattr(module, "PIECE", piece)
    assert read("a.json", json.dumps([*OBJECTS, 12345, "é😀"], indent=1)) == [
        *ROWS,
        (4, 14),
        (5, "é😀"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "Hi, you\n\n  \nid\tthere \n", [(1, "Hi, you"), (2, "id\tthere")]),
        ("a.csv", 'prompt\nHi, you; me\n"a, b"\n', [(1, "Hi, you; me"), (2, "a, b")]),
        ("a.csv", "Prompt\n\nid,prompt\na,One\nb,Two\n", [("a", "One"), ("b", "Two")]),
        ("a.tsv", 'id\tprompt\na\t"Hi," she said\n', [("a", '"Hi," she said')]),
        ("a.csv", 'id,prompt\na,"Open\nb,Next\nc,"Last"\n', [(1, 2), ("b", "Next"), ("c", "Last")]),
        ("a.csv", 'id,prompt\na,"x\ny"\nb,One, two\n', [("a", "x\ny"), ("b", 4)]),
        ("a.csv", "id,prompt,image\na,Short\n", [("a", "Short")]),
        ("a.csv", 'prompt\n"```"\n```python\nHi\n', [(1, "```"), (2, "```python"), (3, "Hi")]),
        ("a.csv", "```csv\nprompt\nHi\n```\n", [(1, "Hi")]),
        ("a.tsv", 'id\tprompt\na\t"def f():\n\treturn"\n', [("a", "def f():\n\treturn")]),
        ("a.tsv", 'id\tprompt\na\t"Two\nlines"\nb\tx\n', [("a", "Two\nlines"), ("b", "x")]),
        ("a.txt", "Is ~{ab~} or +AGE- a word?", [(1, "Is ~{ab~} or +AGE- a word?")]),
        ("a.csv", "id,prompt\n2,One\n,Two\n", [("2", "One"), ("row-2", "Two")]),
        ("a.jsonl", '{"id": 3.0, "prompt": "a"}\n{"id": 3, "prom\n', [(3, "a"), (2, 2)]),
        ("a.csv", "prompt\n" + "long " * 50_000, [(1, "long " * 50_000)]),
        ("a.csv", 'prompt\n"Prompt, now"\nHi, you\n', [(1, "Prompt, now"), (2, "Hi, you")]),
        ("a.csv", "Prompt\n\nprompt,kind\nOne,a\nTwo,b\n", [(1, "One"), (2, "Two")]),
        ("a.csv", "By,Ann\n\nprompt,kind\nOne,a\n", [(1, "One")]),
        ("a.csv", "Prompts, May\nprompt,kind\nOne,a\n", [(1, "One")]),
        ("a.csv", "# Exported\n# by Ann\nprompt\nOne\n", [(1, "One")]),
        ("a.txt", "One\nprompt\tme\nTwo\n", [(1, "One"), (2, "prompt\tme"), (3, "Two")]),
        ("a.jsonl", '{"prompt": "C:\\data"}\n{"prompt": "a\tb"}', [(1, 1), (2, "a\tb")]),
    ],
    ids=range(22),
)
def test_odd_rows(read, name, content, expected):
    assert read(name, content) == expected


@pytest.mark.parametrize(
    "prompt", ["Zoë", "£5", "½ cup", "Il va à Paris", "Hyvää päivää", "Það er þá", "5\xa0€, 20°C"]
)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_few_western_characters_are_read_wherever_they_stand(read, prompt, encoding):
    content = "Plain " * 50_000 + f"\n{prompt}\n"
    assert read("a.txt", content.encode(encoding))[1] == (2, prompt)


POLISH = "Świetna jakość, szybka wysyłka. Żałuję, że nie kupiłem wcześniej, dziękuję"
TURKISH = "Ürün çok güzel, teşekkürler. Kargo hızlıydı ve ışığı sağlam"  # noqa: RUF001


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        (POLISH, "cp1250"),
        (POLISH, "iso8859-2"),
        (TURKISH, "cp1254"),
        (TURKISH, "iso8859-9"),
        ("Да или нет?", "cp1251"),
        ("כן או לא", "cp1255"),
        ("你好", "gbk"),
        ("こんにちは", "shift_jis"),
    ],
)
def test_a_code_page_is_detected(read, prompt, encoding):
    assert read("a.csv", f'id,prompt\na,"{prompt}"\n'.encode(encoding)) == [("a", prompt)]


def test_a_row_that_the_encoding_cannot_decode_fails_alone(read):
    content = b"id,prompt\na,\xc3\xa9\xc3\xa9\nb,cut \xc3\n"
    assert read("a.csv", content, encoding="utf-8") == [("a", "éé"), ("b", 3)]


@pytest.mark.parametrize("separator", "\t|")
def test_quotes_in_a_table_that_quotes_nothing_are_text(read, separator):
    cells = ['"Great" product', '"Never again', "fine", 'size 5"', "end", '"Open', "last"]
    rows = [(str(number), cell) for number, cell in enumerate(cells, 1)]
    lines = [separator.join(row) + "\n" for row in [("id", "prompt"), *rows]]
    assert read("a.tsv", "".join(lines[:6])) == rows[:5]
    assert read("a.tsv", "".join(lines)) == rows


def test_a_quote_that_may_join_rows_is_named(tmp_path):
    lines = ["id\tprompt", '2\t"Never again', "3\tfine", '4\tsize 5"', "5\tend"]
    dataset = Dataset(write_rows(tmp_path / "a.tsv", lines), JobSettings())
    joined, last = (dataset.row(*pair) for pair in dataset.entries())
    assert "on line 2 closes on line 4, but these could also be 3 rows" in str(joined.error)
    assert (last.id, last.error) == ("5", None)


@pytest.mark.parametrize("encoding", ["klingon", "hex", "utf-16"])
def test_a_wrong_encoding_is_named(read, encoding):
    with pytest.raises(InvalidRequestError, match=encoding):
        read("a.jsonl", JSONL, encoding=encoding)


def test_a_named_encoding_is_used(read):
    assert read("a.txt", "Привет".encode("cp1251"), encoding="cp1251") == [(1, "Привет")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", bytes(range(256)), "does not look like text.*--encoding"),
        ("a.csv", "id,prompt\n7,a\n8,b\n7,c\n", "'7' on line 2 and again on line 4"),
        ("a.jsonl", '{"id": 7, "prompt": "a"}\n{"id": "7", "prompt": "b"}', "again on line 2"),
        ("a.csv", "Title\nsku;text\n1;a\n2;b\n", "no column 'prompt', only 'sku', 'text'"),
        ("a.csv", "prompt,Prompt\na,b\n", "one column twice"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "not valid JSON at line 3"),
        ("a.json", '[{"prompt": "a"},', "not valid JSON"),
        ("a.jsonl", "prompt\nHi\n", "no row of a.jsonl can be read"),
        ("a.csv", "id,prompt\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.csv", b"PK\x03\x04", "no workbook that can be read"),
        ("a.parquet", "prompt\nHi\n", "as Parquet"),
        ("a.csv", "question,kind\nQ1,chat\nQ2,prompt\nQ3,chat\n", "either line 1 or line 3"),
        ("a.csv", "question;kind\nQ1;prompt\nQ2;chat\n", "either line 1 or line 2"),
        ("a.csv", "word\nlate\nprompt\nearly\n", "either line 1 or line 3"),
        ("a.csv", "prompt\nPrompt, then answer\nHello, world\n", "line 1 or line 2.*in quotes"),
    ],
    ids=range(16),
)
def test_a_file_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(name, content)


def test_the_input_is_checked_before_the_model_loads(source, target, capsys):
    job = ("batch", "no such model", "-i", write_rows(source, numbered(2) * 2), "-o", target)
    assert cli(*job) == 2
    assert "duplicate ids" in capsys.readouterr().err
    assert cli(*job, "--template", "Rate {review}") == 2
    assert "no column 'review'" in capsys.readouterr().err
    assert [path.name for path in source.parent.iterdir()] == [source.name]


def test_a_job_says_which_columns_it_uses(tmp_path):
    path = write_rows(tmp_path / "a.csv", ["Shop", "SKU;Photo;Title;Price", "1;a.png;Mug;3"])
    settings = JobSettings(id_column="sku", image_column="photo", template="Label {title}")
    assert Dataset(path, settings).describe() == (
        "a.csv has 1 row (table separated by ';', header on line 2, encoding ascii). "
        "id from 'SKU'; prompt from 'Title'; images from 'Photo'; only copied: 'Price'"
    )


def test_an_input_that_changes_under_a_job_stops_it(source):
    entries = Dataset(write_rows(source, numbered(3)), JobSettings()).entries()
    next(entries)
    write_rows(source, numbered(4))
    with pytest.raises(InvalidRequestError, match="changed while the job was reading it"):
        next(entries)


@pytest.mark.parametrize("as_array", [False, True])
def test_rows_are_streamed(source, as_array, monkeypatch):
    monkeypatch.setattr(text, "SAMPLE_BYTES", 1 << 18)  # so that a small file is beyond it
    rows = [{"id": index, "prompt": "word " * 2000} for index in range(1000)]
    write_rows(source, [rows] if as_array else rows)
    tracemalloc.start()
    try:
        assert sum(1 for _ in Dataset(source, JobSettings()).entries()) == 1000
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 5
    finally:
        tracemalloc.stop()

"""Accuracy in a job's summary, its report and a diff, against scikit-learn and SciPy."""

import itertools
import json
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import xlsxwriter
from scipy.stats import binomtest
from sklearn import calibration, metrics

from samebits import InvalidRequestError, SamplingParams, StructuredOutputsParams
from samebits.jobs.accuracy.report import Report
from samebits.jobs.accuracy.statistics import mcnemar, wilson_interval
from samebits.jobs.accuracy.tally import judge
from tests.jobs.files import records, run, write_rows
from tests.released.cases import command

NAMES = ["a", "b", "<script>c"]
CHOICE = SamplingParams(structured_outputs=StructuredOutputsParams(choice=NAMES))


def labelled(llm, target, seed):
    """A job whose labels are then replaced by random ones. Gives the right and the given ones."""
    golds = random.Random(0).choices([*NAMES[:2], NAMES[2].upper()], [5, 3, 1], k=200)
    run(
        llm,
        [{"prompt": "<img src=x>", "Truth": gold} for gold in golds],
        target,
        CHOICE,
        gold_column="truth",
    )
    rng, rows = np.random.default_rng(seed), records(target)
    for row in rows:
        row["probs"] = dict(zip(NAMES, rng.dirichlet([1, 1, 0.5]).tolist(), strict=True))
        row |= {"text": max(NAMES, key=row["probs"].get), "digest": str(rng.random())}
    write_rows(target, rows)
    return np.char.lower(golds), np.array([row["text"] for row in rows])


def test_the_interval_and_the_paired_test_are_scipys():
    for first, second in [*itertools.product([0, 1, 2, 7, 30], repeat=2), (50_300, 49_700)][1:]:
        test = binomtest(first, first + second)
        assert mcnemar(first, second) == pytest.approx(test.pvalue, rel=1e-8)
        assert wilson_interval(first, first + second) == pytest.approx(
            test.proportion_ci(method="wilson"), abs=1e-12
        )


def test_a_report_has_scikit_learns_figures(llms, target):
    golds, labels = labelled(llms("llama"), target, 1)
    report = Report(target, None)
    accuracy = report.tally.accuracy
    assert accuracy.value == metrics.accuracy_score(golds, labels)
    scores = metrics.precision_recall_fscore_support(golds, labels, labels=NAMES)
    np.testing.assert_allclose(
        [accuracy.by_label[name] for name in NAMES], np.array(scores)[[0, 1, 3]].T
    )
    matrix = [[report.tally.confusion[gold, label] for label in NAMES] for gold in NAMES]
    assert matrix == metrics.confusion_matrix(golds, labels, labels=NAMES).tolist()
    sure = np.array([max(row["probs"].values()) for row in records(target)])
    curve = calibration.calibration_curve(golds == labels, sure, n_bins=10)
    np.testing.assert_allclose([(b.accuracy, b.confidence) for b in report.bins], np.array(curve).T)
    assert [row.confidence for _, row, _ in report.listed] == sorted(sure[golds != labels])[:-51:-1]
    assert command("report", target)[0] == 0
    page = Path(f"{target}.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;c" in page and not re.search("<script|<img|href=|https?:", page)
    assert command("report", target, "-o", target)[0] == 2


def test_diff_names_the_fixed_and_the_broken_rows(llms, tmp_path):
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    before, now = (
        np.equal(*labelled(llms("llama"), file, seed)) for seed, file in enumerate(files)
    )
    fixed, broken = np.flatnonzero(now & ~before), np.flatnonzero(before & ~now)
    printed = command("diff", *files, "--html", tmp_path / "diff.html")[1]
    assert f"Was {before.mean():.1%} and is {now.mean():.1%}" in printed
    assert f"{len(fixed)} fixed: '{fixed[0] + 1}'" in printed
    assert f"{len(broken)} broken: '{broken[0] + 1}'" in printed
    assert f"p = {binomtest(len(fixed), len(fixed) + len(broken)).pvalue:.2g})" in printed
    assert (tmp_path / "diff.html").read_text(encoding="utf-8").count('["fixed"') == len(fixed)


def test_the_summary_counts_labels_and_says_what_is_amiss(llms, target):
    rows = [
        {"prompt": p, "gold": g}
        for p, g in [("x", "a"), ("x", "b"), ("x", "z"), ("x", ""), ("", "a")]
    ]
    summary = run(llms("llama"), rows, target, CHOICE)
    ((label, count),) = summary.labels.items()
    assert (count, summary.accuracy) == (4, None)
    assert "Every row got the same label" in str(summary)
    summary = run(llms("llama"), rows, target, CHOICE, gold_column="Gold")
    assert (summary.accuracy.right, summary.accuracy.rows) == (label in "ab", 4)
    for words in ("leaves out 1 row", "1 failed row as wrong", "not among the labels: 'z'"):
        assert words in str(summary)
    with pytest.raises(InvalidRequestError, match="no column 'truth'"):
        run(llms("llama"), rows, target, CHOICE, gold_column="truth")


@pytest.mark.parametrize(
    ("label", "cell", "is_right"),
    [
        ("1", 1.0, True),
        ("0", 0, True),
        ("True", True, True),
        ("yes", " YES ", True),
        ("a", "A", False),
    ],
)
def test_a_right_answer_may_be_spelled_as_tables_spell_it(label, cell, is_right):
    assert judge(label, {"gold": cell}, "gold", {label: 0.6, "A": 0.4}).is_right == is_right


def test_the_guides_commands_run(tiny, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "evaluating.md").read_text(encoding="utf-8")
    cells = [
        line.strip("| ").split(" | ")
        for line in guide.split("\n\n| ", 1)[1].split("\n\n")[0].splitlines()
    ]
    monkeypatch.chdir(tmp_path)
    with xlsxwriter.Workbook("reviews.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([cells[0], *cells[2:]]):
            sheet.write_row(number, 0, row)
    script = "".join(re.findall(r"```sh\n(.*?)```", guide, re.S)).replace("\\\n", "")
    for line in script.splitlines():
        _, *words = (tiny("llama") if "SmolLM2" in word else word for word in shlex.split(line))
        status, printed = command(*words)
        assert status == (words[0] == "diff"), line
    assert "all match" in printed and Path("labels.xlsx.html").exists()
    assert (
        json.loads(Path("labels.xlsx.jsonl.manifest.json").read_bytes())["gold_column"] == "label"
    )

import csv
import errno
import json
import os
import re
import shutil
import subprocess
import zipfile
from collections import Counter
from copy import replace

import openpyxl
import pandas as pd
import pytest

import hexp
from hexp.sheets.coherence import compute_krippendorff_alpha
from hexp.sheets.simulation import fill_with_simulated_answers
from tests.tabular.csv_variants import CSV_VARIANTS
from tests.toys import load_toy_model, score_by_hash

TEXTS = [f"café text {index} has five" for index in range(8)]

pytestmark = pytest.mark.filterwarnings("ignore:.*not Unicode")


@pytest.fixture(scope="module")
def runs():
    return hexp.explain_many(load_toy_model(score_by_hash), TEXTS, ["he-loo", "hedge"])


def read_key_items(directory):
    return json.loads((directory / "key.json").read_text())["items"]


def read_rows(path):
    if path.suffix == ".xlsx":
        return [[cell or "" for cell in row] for row in openpyxl.load_workbook(path).active.values][1:]
    return [row[:3] for row in csv.reader(path.read_text("utf-8-sig").splitlines())]


def read_unpacked_bytes(path):
    if path.suffix == ".csv":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def choose_answer(item):
    """HE-LOO's spans are always followed. HEDGE's get N/A from two raters of four, and a blank from a third."""
    if item["method"] == "he-loo":
        return item["predicted"]
    return {"rater-01": "N/A", "rater-02": "N/A", "rater-03": ""}.get(item["rater"], item["predicted"])


def fill_sheets(directory, variant="clean"):
    key = read_key_items(directory)
    for path in sorted(directory.glob("rater-*")):
        if path.suffix == ".xlsx":
            workbook = openpyxl.load_workbook(path)
            for item_id, _, cell in workbook.active.iter_rows(min_row=3):
                cell.value = choose_answer(key[item_id.value]) or None
            workbook.save(path)
        else:
            header, *rows = read_rows(path)
            path.write_bytes(
                CSV_VARIANTS[variant](
                    [header, *([item_id, phrase, choose_answer(key[item_id])] for item_id, phrase, _ in rows)]
                )
            )


def assert_expected_ratings(directory):
    ratings = hexp.sheets.score(directory)
    # Half the texts go to raters 1 and 3 (N/A, blank: 0), and half to raters 2 and 4 (N/A, a match: 0.5).
    counts = ratings.coherence[["coherence", "texts", "answers", "N/A", "missing"]]
    assert counts.values.tolist() == [[1, 8, 16, 0, 0], [0.25, 8, 12, 8, 4]]
    assert ratings.differences.loc["he-loo - hedge", "mean"] == 0.75
    assert not ratings.simulated


@pytest.mark.parametrize("format", ["xlsx", "csv"])
def test_export_is_blind_balanced_and_seeded(runs, tmp_path, format):
    paths = hexp.sheets.export(runs, tmp_path / "a", 4, format=format)
    key = read_key_items(tmp_path / "a")
    orders = set()
    for path in paths:
        header, *rows = read_rows(path)
        assert header == ["id", "phrase", "answer"]
        items = [key[item_id] for item_id, _, _ in rows]
        assert len({item["text"] for item in items}) == len(items) == 8
        assert Counter(item["method"] for item in items) == {"he-loo": 4, "hedge": 4}
        assert all(2 <= len(phrase.replace("… ", "").split()) < 5 and not answer for _, phrase, answer in rows)
        orders.add(tuple(item["text"] for item in items))
        assert not re.search(b"hedge|he-loo", read_unpacked_bytes(path))
    assert len(orders) == 4 and len(key) == 32
    assert read_rows(hexp.sheets.export(runs, tmp_path / "b", 4, format=format)[0]) == read_rows(paths[0])
    fill_sheets(tmp_path / "a")
    assert_expected_ratings(tmp_path / "a")


def test_export_unlocks_only_the_answers_and_adds_a_drop_down(runs, tmp_path):
    workbook = openpyxl.load_workbook(hexp.sheets.export(runs, tmp_path, 2)[0])
    worksheet = workbook.active
    assert worksheet.protection.sheet and "N/A if you cannot tell" in worksheet["A1"].value
    assert [cell.protection.locked for cell in worksheet[3]] == [True, True, False]
    assert "C10" in worksheet.data_validations.dataValidation[0].sqref
    assert [row[0] for row in workbook["choices"].values] == ["no", "yes", "N/A"]


def test_export_stores_a_formula_as_text(tmp_path):
    explanation = hexp.explain(load_toy_model(lambda text: 0.6 + 0.3 * ("=" in text)), "=SUM(A1:A9) x", "loo")
    options = {"raters": 1, "min_words": 1, "labels": ["no", "yes"]}
    cell = openpyxl.load_workbook(hexp.sheets.export([explanation], tmp_path / "x", **options)[0]).active["B3"]
    assert (cell.value, cell.data_type) == ("=SUM(A1:A9)", "s")
    assert (
        read_rows(hexp.sheets.export([explanation], tmp_path / "c", format="csv", **options)[0])[1][1] == "'=SUM(A1:A9)"
    )


def test_export_never_overwrites(runs, tmp_path):
    (tmp_path / "rater-02.csv").write_text("work")
    with pytest.raises(hexp.InputError, match="never overwrites"):
        hexp.sheets.export(runs, tmp_path, 2)
    assert os.listdir(tmp_path) == ["rater-02.csv"]


def test_export_rejects_an_unbalanced_study(runs, tmp_path):
    without_groups = [replace(explanation, groups=()) for explanation in runs["hedge"]]
    for explanations, raters, message in (
        (runs, 1, "2 raters"),
        ({**runs, "x": without_groups[1:]}, 4, "share"),
        (without_groups, 4, "min_words=1"),
    ):
        with pytest.raises(hexp.InputError, match=message):
            hexp.sheets.export(explanations, tmp_path, raters)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_score_reads_every_csv_variant(runs, tmp_path, variant):
    hexp.sheets.export(runs, tmp_path, 4, format="csv")
    fill_sheets(tmp_path, variant)
    assert_expected_ratings(tmp_path)


@pytest.mark.skipif(not shutil.which("soffice") and not os.environ.get("CI"), reason="LibreOffice is not installed")
@pytest.mark.parametrize("format", ["xlsx", "csv"])
def test_score_reads_sheets_saved_by_libreoffice(runs, tmp_path, format):
    paths = hexp.sheets.export(runs, tmp_path / "out", 4)
    fill_sheets(tmp_path / "out")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run(
        ["soffice", profile, "--headless", "--convert-to", format, "--outdir", tmp_path / "back", *paths], check=True
    )
    shutil.copy(tmp_path / "out" / "key.json", tmp_path / "back")
    assert_expected_ratings(tmp_path / "back")


def test_score_reports_errors_by_file_and_row(runs, tmp_path):
    path = hexp.sheets.export(runs, tmp_path, 2, format="csv")[1]
    with pytest.raises(hexp.InputError, match="any answers"):
        hexp.sheets.score(tmp_path)
    rows = read_rows(path)
    rows[1][2] = "yes"
    rows[2][2] = "maybe"
    rows[3][0] = "zzz"
    rows[4][2] = "n/a"
    path.write_bytes(CSV_VARIANTS["clean"]([*rows, [rows[1][0], "", "no"]]))
    with pytest.raises(hexp.InputError) as error:
        hexp.sheets.score(tmp_path)
    assert [line.split(":")[0] for line in str(error.value).splitlines()[1:]] == [
        f"rater-02.csv, row {number}" for number in (3, 4, 10)
    ]


def test_compute_krippendorff_alpha_matches_a_worked_example():
    # Units aa, ab, bb: disagreement 2/6 observed, against 18/30 expected. A lone answer does not count.
    answers = pd.DataFrame({"text": [1, 1, 2, 2, 3, 3, 4, 4], "method": "m", "answer": [*"aaabbba", None]})
    assert compute_krippendorff_alpha(answers) == pytest.approx(1 - (2 / 6) / (18 / 30))


def test_fill_with_simulated_answers_marks_the_study_and_overwrites_nothing(runs, tmp_path):
    hexp.sheets.export(runs, tmp_path, 4)
    fill_with_simulated_answers(tmp_path)
    assert "SIMULATED" in repr(hexp.sheets.score(tmp_path))
    with pytest.raises(hexp.InputError, match="already has answers"):
        fill_with_simulated_answers(tmp_path)


def test_score_skips_no_returned_sheet(runs, tmp_path):
    paths = hexp.sheets.export(runs, tmp_path, 4, format="csv")
    fill_sheets(tmp_path, "UTF-16 with tabs")
    paths[0].rename(tmp_path / "rater-01.txt")
    assert_expected_ratings(tmp_path)
    paths[1].rename(tmp_path / "mine.numbers")
    with pytest.raises(hexp.InputError, match="as xlsx or CSV"):
        hexp.sheets.score(tmp_path)


def test_score_reads_every_tab_of_a_workbook(runs, tmp_path):
    paths = hexp.sheets.export(runs, tmp_path, 4, format="csv")
    fill_sheets(tmp_path)
    workbook = openpyxl.Workbook()
    workbook.active.append(["Thanks, everyone"])
    for path in paths:
        worksheet = workbook.create_sheet(path.stem)
        for row in read_rows(path):
            worksheet.append(row)
        path.unlink()
    workbook.save(tmp_path / "all.xlsx")
    assert_expected_ratings(tmp_path)


def test_score_rejects_a_column_that_was_sorted_alone(runs, tmp_path):
    path = hexp.sheets.export(runs, tmp_path, 2, format="csv")[0]
    header, *rows = read_rows(path)
    sorted_ids = sorted(row[0] for row in rows)
    path.write_bytes(
        CSV_VARIANTS["clean"]([header, *([item_id, row[1], "yes"] for item_id, row in zip(sorted_ids, rows))])
    )
    with pytest.raises(hexp.InputError, match=r"row \d+: the phrase is not that of the id"):
        hexp.sheets.score(tmp_path)


@pytest.mark.parametrize("format", ["xlsx", "csv"])
@pytest.mark.parametrize("successful_write_count", [0, 2, 4])
def test_export_can_be_retried_after_a_full_disk(runs, tmp_path, monkeypatch, format, successful_write_count):
    remaining_writes = iter(range(successful_write_count))

    def fail_when_full(descriptor):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_when_full)
        with pytest.raises(OSError, match="No space"):
            hexp.sheets.export(runs, tmp_path, 4, format=format)
    assert os.listdir(tmp_path) == []
    assert len(hexp.sheets.export(runs, tmp_path, 4, format=format)) == 4


def test_export_matches_span_lengths(runs, tmp_path):
    def build_chain(explanation, scores):
        """Merge the words from left to right, with the given scores for the groups of 2, 3, 4 and 5 words."""
        groups = [hexp.Group(tuple(range(size)), score) for size, score in enumerate(scores, start=2)]
        return replace(explanation, groups=tuple(groups), word_scores=(0.0, 0.5, 0.0, 0.0, 0.0))

    chains = {
        "short": [build_chain(explanation, [0.3, 0.2, 0.1, 9]) for explanation in runs["hedge"]],
        "long": [build_chain(explanation, [1, 2, 3, 9]) for explanation in runs["hedge"]],
    }
    options = {"raters": 2, "min_words": 1, "format": "csv"}
    with pytest.warns(UserWarning, match=r"short: 1\.0, long: 4\.0.*match_lengths"):
        hexp.sheets.export(chains, tmp_path / "unmatched", **options)
    hexp.sheets.export(chains, tmp_path / "matched", match_lengths=True, **options)
    assert {item["phrase"] for item in read_key_items(tmp_path / "matched").values()} == {"text"}


def test_export_with_matched_lengths_shows_each_methods_best_span_of_that_length(runs, tmp_path):
    hexp.sheets.export(runs, tmp_path, 2, match_lengths=True, format="csv")
    items = pd.DataFrame(read_key_items(tmp_path).values())
    assert items.groupby("text")["words"].nunique().tolist() == [1] * len(TEXTS)
    for item in items.itertuples():
        explanation = runs[item.method][item.source]
        candidates = [group for group in explanation.groups if len(group.positions) == item.words]
        assert item.phrase == explanation.phrase(max(candidates, key=lambda group: group.score).positions)


def test_score_counts_an_error_cell_as_not_applicable(runs, tmp_path):
    path = hexp.sheets.export(runs, tmp_path, 2)[0]
    workbook = openpyxl.load_workbook(path)
    workbook.active["C3"] = "#N/A"
    workbook.save(path)
    assert hexp.sheets.score(tmp_path).answers["answer"].dropna().tolist() == ["N/A"]


def test_score_reports_an_unclosed_quotation_mark(runs, tmp_path):
    path = hexp.sheets.export(runs, tmp_path, 2, format="csv")[0]
    path.write_text(f'id,phrase,answer\n{read_rows(path)[1][0]},"café,yes\n')
    with pytest.raises(hexp.InputError, match="row 2: A quotation mark"):
        hexp.sheets.score(tmp_path)


def test_export_rejects_explanations_of_another_class_than_the_prediction(tmp_path):
    run = hexp.explain_many(load_toy_model(lambda text: 0.9), TEXTS, "he-loo", target="no")
    with pytest.raises(hexp.InputError, match="without `target`"):
        hexp.sheets.export(run, tmp_path / "study")

"""Reading run directories, and the forms in which runs are accepted."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import hexp
from hexp.runs import run_directory
from hexp.runs.records import ExplanationRecord, load_records
from hexp.runs.run_directory import Run
from hexp.runs.sources import group_by_method, load_single_run, match_rows
from tests.toys import LABELS, load_toy_model, score_by_hash, score_by_keywords

TEXTS = [f"text {i} has {'more ' * i}words" for i in range(5)]
FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize("can_replace_open_files", [True, False], ids=["POSIX", "Windows"])
def test_an_open_run_is_unchanged_by_a_rerun_or_a_deletion(tmp_path, monkeypatch, can_replace_open_files):
    monkeypatch.setattr(run_directory, "_CAN_REPLACE_OPEN_FILES", can_replace_open_files)
    directory = tmp_path / "run"
    run = hexp.explain_many(load_toy_model(score_by_hash), TEXTS[1:], out=directory)
    expected = list(run)
    assert len(hexp.explain_many(load_toy_model(score_by_hash), TEXTS, ids=list("abcde"), out=directory)) == 5
    assert list(run) == expected
    shutil.rmtree(directory)
    hexp.explain_many(load_toy_model(score_by_keywords), TEXTS, out=directory)
    assert list(run) == expected
    assert [record.text for record in load_records(run)] == TEXTS[1:]


def test_an_open_run_reports_an_edit_in_place(tmp_path):
    hexp.explain_many(load_toy_model(score_by_hash), TEXTS * 20, out=tmp_path)
    run = hexp.read(tmp_path)
    path = tmp_path / "explanations.jsonl"
    path.write_bytes(path.read_bytes().replace(b"text", b"TEXT"))
    with pytest.raises(hexp.InputError, match="was edited after it was opened"):
        run[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"text 1", b"text \xff"),
        (b'"predicted":', b'"other":'),
        (b'"offsets":', b'"other":'),
        (b'"row":', b'"other":'),
        (b'"explanation":', b'"other":'),
        (b'"explanation":', b'"explanation":3,"other":'),
        (b'{"row"', b"[]\n{"),
    ],
)
def test_a_damaged_line_is_reported_by_number_and_recomputed_once_deleted(tmp_path, old, new):
    model = load_toy_model(score_by_hash)
    expected = list(hexp.explain_many(model, TEXTS[:3], "loo", out=tmp_path))
    path = tmp_path / "explanations.jsonl"
    first, second, third = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + second.replace(old, new) + third)
    for read_all in (
        lambda: list(hexp.read(tmp_path)),
        lambda: load_records(hexp.read(tmp_path)),
        lambda: hexp.explain_many(model, TEXTS[:3], "loo", out=tmp_path),
    ):
        with pytest.raises(hexp.InputError, match=r"Line 2 of .*explanations\.jsonl"):
            read_all()
    path.write_bytes(first + third)
    assert list(hexp.explain_many(model, TEXTS[:3], "loo", out=tmp_path)) == expected


@pytest.mark.parametrize(
    ("header", "message"),
    [({"version": 3}, "is damaged"), ({"version": 3, "settings": {}}, "is damaged"), ({"version": 99}, "Upgrade hexp")],
)
def test_read_rejects_an_invalid_header(tmp_path, header, message):
    (tmp_path / "run.json").write_text(json.dumps({"format": "hexp-run", **header}))
    with pytest.raises(hexp.InputError, match=message):
        hexp.read(tmp_path)


def test_read_names_the_subdirectories_of_several_methods(tmp_path):
    hexp.explain_many(load_toy_model(score_by_hash), TEXTS[:1], ["loo", "random"], out=tmp_path)
    with pytest.raises(hexp.InputError, match="loo, random"):
        hexp.read(tmp_path)
    assert list(group_by_method(tmp_path)) == ["loo", "random"]
    with pytest.raises(hexp.InputError, match="several"):
        load_single_run(tmp_path)


def test_a_run_pickles_with_its_predictions():
    run = hexp.explain_many(load_toy_model(score_by_keywords), ["good", "bad"], labels=["no", "no"], only="errors")
    restored = pickle.loads(pickle.dumps(run))
    assert (list(restored), restored.predictions, repr(restored)) == (list(run), run.predictions, repr(run))


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_records_of_a_stored_run_equal_those_of_its_explanations(version):
    run = hexp.read(FORMATS / version / "run")
    in_memory = Run(list(run), run.settings)
    assert load_records(run) == load_records(in_memory) == list(map(ExplanationRecord.from_explanation, run))
    assert all(record.predicted_probability for record in load_records(run))


def test_group_by_method_names_runs_by_method_and_by_model():
    def old_model(texts):
        return [[0.4, 0.6]] * len(texts)

    def new_model(texts):
        return [[0.3, 0.7]] * len(texts)

    old, new = (hexp.explain_many(hexp.load(model, labels=LABELS), TEXTS, "loo") for model in (old_model, new_model))
    assert group_by_method([old, new]) == {"loo, old_model": old, "loo, new_model": new}
    assert list(group_by_method([old, list(old)])) == ["loo", "loo (2)"]
    assert group_by_method(iter(old)) == {"loo": list(old)}
    assert group_by_method({"mine": old[0]}) == {"mine": [old[0]]}
    for invalid in ([], [3], {"a": ["text"]}, None):
        with pytest.raises(hexp.InputError, match="explanations"):
            group_by_method(invalid)


def test_match_rows_pairs_by_id_and_text_then_text_then_string_id():
    def make_records(texts, ids):
        return load_records(hexp.explain_many(load_toy_model(score_by_hash), texts, "loo", ids=ids))

    first = make_records(["a", "a", "b", "c", "d"], ["x", "y", 2, "z", 4])
    second = make_records(["a", "a", "edited", "b", "other"], ["y", "x", "z", 3, 4])
    assert match_rows(first, second) == {0: 1, 1: 0, 2: 3, 3: 2}

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.experiments import result_store
from hexp.experiments.result_files import ResultFile, read_result_file, write_table
from hexp.experiments.result_store import Results, ResultStore, committed_results
from hexp.experiments.runner import reproduce

FORMATS = Path(__file__).parents[1] / "formats"
HEADER = {"format": "hexp-results", "version": 3}
metric_values = st.floats(-1e6, 1e6).map(lambda value: round(value, 4))


@given(st.lists(st.tuples(metric_values, st.none() | st.lists(metric_values, max_size=3)), min_size=1, max_size=6))
def test_write_table_preserves_every_metric_value_exactly(tmp_path_factory, rows):
    records = []
    for value, levels in rows:
        record = {"method": "loo", "seed": 0, "method_version": 1, "aopc": value}
        records.append(record if levels is None else {**record, "aopc by level": levels})
    path = tmp_path_factory.mktemp("results") / "setting.parquet"
    write_table(path, ResultFile(HEADER, records))
    assert read_result_file(path) == ResultFile(HEADER, records)


@pytest.mark.parametrize("path", [FORMATS / "v1/results/part.jsonl", FORMATS / "v2/results/loo.v1.jsonl"])
def test_results_read_keeps_every_field_of_an_older_version(path):
    header, line = map(json.loads, path.read_text().splitlines())
    results = Results.read(path.parent)
    (row,) = results.rows.to_dict("records")
    assert line.items() <= row.items()
    assert (row["method"], row["network"], row["format_version"]) == ("loo", header["network"], header["version"])
    assert results.get_values(metrics=["calls"])["value"].tolist() == [line["calls"]]


def test_results_read_opens_the_stored_example_of_version_3():
    results = Results.read(FORMATS / "v3/results")
    values = results.get_values(metrics=["aopc_del_20", "accuracy"]).groupby("method")["value"].sum().round(4)
    assert values.to_dict() == json.loads((FORMATS / "v3/results/expected.json").read_text())["sums"]


def test_migrate_preserves_the_values_and_supersedes_the_old_files(tmp_path):
    shutil.copytree(FORMATS / "v2/results", tmp_path / "setting")
    expected = Results.read(tmp_path).get_values()
    ResultStore(tmp_path).migrate()
    results = Results.read(tmp_path)
    assert sorted(results.rows["format_version"]) == [2, 3]
    pd.testing.assert_frame_equal(
        *(values.sort_values("metric", ignore_index=True) for values in (results.get_values(), expected))
    )
    assert "comprehensiveness_del" in set(expected["metric"])


def test_results_read_rejects_a_newer_version_and_a_foreign_file(tmp_path):
    write_table(tmp_path / "a.parquet", ResultFile({**HEADER, "version": 4}))
    with pytest.raises(hexp.InputError, match="Upgrade hexp"):
        Results.read(tmp_path)
    pd.DataFrame({"text": ["a"]}).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(hexp.InputError, match="not in the format"):
        Results.read(tmp_path)


def test_compact_recovers_the_journal_of_a_killed_process(define_toy_experiment, tmp_path, monkeypatch):
    define_toy_experiment()
    with monkeypatch.context() as patch:
        patch.setattr(result_store, "_compact_journal", lambda path: None)
        expected = reproduce("toy", out=tmp_path).rows
    (journal,) = tmp_path.glob("*.journal")
    content = journal.read_bytes()
    journal.write_bytes(content + b'{"method":"loo","se')

    ResultStore(tmp_path).compact()
    assert not journal.exists()
    assert pq.read_metadata(journal.with_suffix(".parquet")).num_rows == len(expected) + 1  # One is the accuracy.
    journal.write_bytes(content)  # A kill just before the journal's deletion leaves both.
    assert len(Results.read(tmp_path).rows) == len(expected) == 12


def test_committed_results_are_found_from_any_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert result_store.committed_folder() == Path(__file__).parents[2] / "figures" / "data"
    monkeypatch.setattr(hexp, "__file__", str(tmp_path / "site-packages" / "hexp" / "__init__.py"))
    with pytest.raises(hexp.InputError, match="git repository"):
        committed_results()


def test_committed_results_fit_the_size_limit():
    assert sum(path.stat().st_size for path in result_store.committed_folder().rglob("*")) <= 20_000_000

from copy import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import hexp
from hexp.experiments import setting_run
from hexp.experiments.datasets import load_data
from hexp.experiments.definitions.registry import EXPERIMENTS
from hexp.experiments.result_store import Results, ResultStore
from hexp.experiments.runner import reproduce
from hexp.experiments.setting_run import SettingRun
from hexp.experiments.specs import ModelSpec, derive_variant, specify_method
from hexp.methods.registry import METHODS
from hexp.runs.job import Task, TaskResult
from tests.toys import score_by_hash, score_by_keywords

pytestmark = pytest.mark.filterwarnings("ignore::hexp.experiments.datasets.DemoDataWarning")


def get_sorted_values(results):
    return results.get_values().sort_values(["method", "metric", "example"], ignore_index=True)


def test_reproduce_saves_what_evaluate_gives_and_no_text(define_toy_experiment, tmp_path):
    setting = define_toy_experiment()
    model = setting.model.classifier
    results = reproduce("toy", out=tmp_path)
    examples = setting.sample.get_examples(6)
    explanations = [hexp.explain(model, example.text, "he-loo") for example in examples]
    rows = results.rows.query("method == 'he-loo'")
    assert rows["example"].tolist() == [example.key for example in examples]
    expected = hexp.evaluate(model, explanations, ["aopc_del_20"])["aopc_del_20"]
    assert rows["aopc_del_20"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)

    is_correct = [
        (score_by_hash(example.text) > 0.5) == (example.label == "positive")
        for example in setting.sample.get_examples(20)
    ]
    assert results.get_values(metrics=["accuracy"])["value"].tolist() == is_correct
    (path,) = tmp_path.glob("*.parquet")
    content = str([pq.read_table(path).to_pylist(), pq.read_metadata(path).metadata])
    assert not any(word in content for word in ("was", "film", "plot", "dull"))


@pytest.mark.parametrize(("uses_gpu", "expected"), [(False, [2, 2, 2]), (True, [6])])
def test_costly_texts_make_smaller_chunks_on_a_cpu(define_toy_experiment, tmp_path, uses_gpu, expected):
    """Each text is 1,024 calls of 400 words, or an estimated 205 of a chunk's 300 seconds."""
    setting = define_toy_experiment(methods=[specify_method("shap", [], budget=1024)])
    run = SettingRun(setting, "quick", ResultStore(tmp_path))
    tasks = [Task(row, " ".join(["word"] * 400), row, None, tuple(run.spec_by_step)) for row in range(6)]
    assert list(map(len, run._split_into_chunks(tasks, uses_gpu))) == expected


def test_reproduce_resumes_an_interrupted_run_from_a_paired_prefix(define_toy_experiment, tmp_path, monkeypatch):
    setting = define_toy_experiment()
    expected = reproduce("toy", out=tmp_path / "whole")
    process_task = setting_run.Job._process_task

    def interrupt_fifth_text(job, model, task, run):
        if task.row == 4:
            raise KeyboardInterrupt
        return process_task(job, model, task, run)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(setting_run, "_MAX_CHUNK_TEXTS", 2)
        patch.setattr(setting_run.Job, "_process_task", interrupt_fifth_text)
        reproduce("toy", out=tmp_path / "resumed")
    saved = Results.read(tmp_path / "resumed").rows.groupby("method")["example"].agg(list)
    assert saved.tolist() == [[example.key for example in setting.sample.get_examples(4)]] * 2
    resumed = reproduce("toy", out=tmp_path / "resumed")
    pd.testing.assert_frame_equal(get_sorted_values(resumed), get_sorted_values(expected))


def test_reproduce_loads_no_model_when_everything_is_saved(define_toy_experiment, tmp_path, monkeypatch, capsys):
    define_toy_experiment()
    reproduce("toy", out=tmp_path)
    monkeypatch.setattr(ModelSpec, "load", lambda *arguments: pytest.fail("No row was missing."))
    assert len(reproduce("toy", out=tmp_path).rows) == 12
    assert capsys.readouterr().out.endswith("toy (quick): already saved\n")


def test_reproduce_derives_a_new_row_from_the_stored_explanations(define_toy_experiment, tmp_path, monkeypatch):
    he_loo = specify_method("he-loo", ["aopc_del_20"])
    derived = derive_variant(he_loo, "half", metrics=["aopc_del_50"], explanations_from="he-loo")
    define_toy_experiment(methods=[he_loo, derived])
    expected = reproduce("toy", out=tmp_path / "together")

    reproduce("toy", out=tmp_path / "later", methods=["he-loo", "accuracy"])
    monkeypatch.setattr(
        setting_run.Explainer, "explain", lambda *arguments, **options: pytest.fail("The tree is stored.")
    )
    results = reproduce("toy", out=tmp_path / "later")

    pd.testing.assert_frame_equal(get_sorted_values(results), get_sorted_values(expected))
    assert len(results.rows.query("method == 'he-loo (half)'")) == 6


def test_restore_order_holds_back_results_until_all_earlier_texts_are_complete():
    tasks = [Task(row, "text", row, None, ("a", "b")) for row in range(3)]
    arrivals = [(2, "a"), (2, "b"), (0, "b"), (0, "a"), (1, "a")]
    results = setting_run._restore_order(tasks, [TaskResult(row, row, step) for row, step in arrivals])
    assert [(result.row, result.step) for result in results] == [(0, "b"), (0, "a")]


def test_reproduce_texts_replaces_the_counts_of_every_method(define_toy_experiment, tmp_path):
    loo = specify_method("loo", ["aopc_del_20"])
    define_toy_experiment(
        methods=[loo, derive_variant(loo, "few", max_texts=2), derive_variant(loo, "off", max_texts=0)]
    )
    assert reproduce("toy", out=tmp_path).rows["method"].value_counts().to_dict() == {"loo": 6, "loo (few)": 2}
    assert reproduce("toy", out=tmp_path, texts=8).rows["method"].value_counts().tolist() == [8, 8, 8]


def test_reproduce_rejects_other_weights_and_other_settings(define_toy_experiment, tmp_path):
    define_toy_experiment()
    reproduce("toy", out=tmp_path, methods=["loo"])
    define_toy_experiment(probability=score_by_keywords)
    with pytest.raises(hexp.InputError, match="rows from other weights"):
        reproduce("toy", out=tmp_path, methods=["he-loo"])
    define_toy_experiment(unit="glued")
    with pytest.raises(hexp.InputError, match="`unit` was 'word'"):
        reproduce("toy", out=tmp_path)
    assert set(Results.read(tmp_path).rows["method"]) == {"loo"}


def test_reproduce_completes_other_settings_before_it_raises_for_a_conflict(
    no_data, define_toy_experiment, tmp_path, capsys
):
    define_toy_experiment()
    reproduce("toy", out=tmp_path)
    define_toy_experiment(unit="glued")
    reproduce("toy", out=tmp_path, dry_run=True)
    assert "toy (quick): cannot be resumed\n  Cannot resume" in capsys.readouterr().out
    with pytest.raises(hexp.InputError, match="Cannot resume"):
        reproduce(["toy", "snli.*.plain.0"], out=tmp_path)
    assert set(Results.read(tmp_path).rows["experiment"]) == {"toy", "snli"}


def test_reproduce_skips_a_setting_that_another_writer_holds(define_toy_experiment, tmp_path):
    key = define_toy_experiment().get_labels("quick").key
    with ResultStore(tmp_path).open_writer(key), pytest.warns(UserWarning, match="another process"):
        assert reproduce("toy", out=tmp_path).rows.empty


def test_reproduce_recomputes_only_a_method_whose_version_changed(define_toy_experiment, tmp_path, monkeypatch):
    define_toy_experiment()
    reproduce("toy", out=tmp_path)
    monkeypatch.setitem(METHODS, "loo", replace(METHODS["loo"], version=7))
    results = reproduce("toy", out=tmp_path)
    assert results.rows.groupby(["method", "method_version"]).size().tolist() == [6, 6, 6]
    values = results.get_values(metrics=["calls"])
    assert set(zip(values["method"], values["method_version"])) == {("he-loo", 1), ("loo", 7)}


def test_reproduce_saves_the_other_methods_before_it_raises_for_a_broken_one(define_toy_experiment, tmp_path):
    define_toy_experiment()
    with pytest.raises(hexp.InputError, match=r"broken, seed 0 failed on 6 texts.*division by zero"):
        reproduce("toy", out=tmp_path, extra={"broken": lambda words: 1 / 0})
    assert len(Results.read(tmp_path).rows) == 12


def test_reproduce_on_dask_equals_a_local_run(define_toy_experiment, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    define_toy_experiment()
    monkeypatch.setattr(setting_run, "_MAX_CHUNK_TEXTS", 2)
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, n_workers=2, **loopback) as client:
        on_dask = reproduce("toy", out=tmp_path / "dask", client=client)
    pd.testing.assert_frame_equal(on_dask.rows, reproduce("toy", out=tmp_path / "local").rows)


def test_estimate_cost_counts_the_calls_of_the_missing_rows(define_toy_experiment, tmp_path):
    setting = define_toy_experiment(methods=[specify_method("loo", [])])
    reproduce("toy", out=tmp_path, texts=2)
    calls, _ = SettingRun(setting, "quick", ResultStore(tmp_path)).estimate_cost()
    assert calls == sum(len(example.text.split()) + 1 for example in setting.sample.get_examples(6)[2:])


def test_dry_run_prices_every_experiment_and_writes_nothing(no_data, tmp_path, capsys):
    reproduce(preset="quick", out=tmp_path / "out", dry_run=True)
    lines = [line for line in capsys.readouterr().out.splitlines() if not line.startswith(" ")]
    assert [line.split()[0] for line in lines] == list(EXPERIMENTS)
    assert [line.split()[0] for line in lines if "calls and" not in line] == ["bert", "people"]
    assert not (tmp_path / "out").exists()


def test_reproduce_selects_settings_by_key_pattern(no_data, tmp_path):
    results = reproduce("snli.*.plain.0", "quick", out=tmp_path)
    (setting,) = results.settings.to_dict("records")
    assert (setting["variant"], setting["training_origin"], setting["regenerable"]) == ("plain", "generated", "no")
    assert setting["training_rows"] == len(load_data("demo-pairs", "train").sample(4000))
    assert np.isfinite(results.get_values(metrics=["comprehensiveness_del"])["value"]).sum() == 8
    with pytest.raises(hexp.InputError, match="Unknown experiment 'snl'"):
        reproduce("snl", "quick", out=tmp_path)


def test_quick_preset_cannot_write_the_committed_results(no_data, tmp_path, monkeypatch):
    for name in ("hexp", "figures/data"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hexp.InputError, match="standard"):
        reproduce("snli", "quick", out=tmp_path / "figures" / "data")

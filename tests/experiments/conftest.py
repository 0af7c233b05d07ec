from copy import replace

import pytest

import hexp
from hexp.experiments import datasets
from hexp.experiments.definitions.registry import EXPERIMENTS
from hexp.experiments.specs import ExperimentSpec, ModelSpec, SampleSpec, SettingSpec, specify_method
from tests.toys import RecordingFunction, score_by_hash


@pytest.fixture
def no_data(tmp_path, monkeypatch):
    """Make every public data set unavailable: no HEXP_DATA, no hub, and no earlier download."""
    datasets._warn_once.cache_clear()
    monkeypatch.delenv("HEXP_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets, "_is_on_hub", lambda repository: False)


@pytest.fixture
def define_toy_experiment(monkeypatch):
    """Return a function that registers the experiment "toy", with one setting on a function model."""

    def define(probability=score_by_hash, **changes):
        classifier = hexp.load(RecordingFunction(probability), labels=["negative", "positive"], name="toy")
        setting = SettingSpec(
            experiment="toy",
            model=ModelSpec("function", "function", "function", classifier=classifier),
            sample=SampleSpec(datasets.Dataset("demo-reviews"), ("test",), order="random"),
            text_count=6,
            methods=[specify_method(name, ["aopc_del_20"]) for name in ("loo", "he-loo")],
            accuracy_count=20,
        )
        setting = replace(setting, **changes)
        experiment = ExperimentSpec("toy", "A test", lambda preset, sizes: [setting], {"quick": None})
        monkeypatch.setitem(EXPERIMENTS, "toy", experiment)
        return setting

    return define

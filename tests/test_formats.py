"""What an earlier release stored must still open. Add an example for each new version, and never change one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import hexp
from hexp.experiments import Results
from hexp.training import checkpoint
from tests.toys import load_toy_model, score_by_keywords

V1 = Path(__file__).parent / "formats" / "v1"
V2 = V1.with_name("v2")


@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
def test_read_opens_a_stored_run_with_every_field(version):
    run = hexp.read(version / "run")
    stored = [json.loads(line) for line in (version / "run" / "explanations.jsonl").read_text().splitlines()]
    stored = sorted((entry for entry in stored if entry["row"] is not None), key=lambda entry: entry["row"])
    assert len(hexp.drivers(run))
    for explanation, entry in zip(run, (entry for entry in stored if "explanation" in entry), strict=True):
        for reason in entry["explanation"].get("reasons", ()):
            reason["standard_error"] = None  # Version 3 added it.
        assert all(
            explanation.to_dict()[key] == value for key, value in entry["explanation"].items() if key != "version"
        )
    assert (run[0].groups[0].positions, run[1].boundary, run.failures[0].row) == ((0, 2), 2, 1)


@pytest.mark.filterwarnings("ignore::hexp.runs.FailedRows")
def test_explain_many_resumes_a_version_1_run(tmp_path):
    directory = shutil.copytree(V1 / "run", tmp_path / "run")
    lines = directory / "explanations.jsonl"
    lines.write_text(lines.read_text().splitlines(keepends=True)[0])
    texts = ["not very good", "", ("a café", "bad")]
    assert len(hexp.explain_many(load_toy_model(score_by_keywords), texts, "he-lime", samples=50, out=directory)) == 2


def test_read_derives_the_predicted_probability_of_a_version_2_explanation():
    explanation = hexp.read(V2 / "run")[0]
    assert explanation.predicted_probability == explanation.probability
    other_target = explanation.to_dict() | {"version": 2, "target": "other"}
    del other_target["predicted_probability"]
    assert hexp.Explanation.from_dict(other_target).predicted_probability is None


def test_select_is_unchanged_for_version_1_explanations():
    for expected in json.loads((V1 / "he-fast.json").read_text()):
        explanation = hexp.Explanation.from_dict(expected["explanation"])
        assert [list(explanation.select(k)) for k in range(len(explanation.words) + 1)] == expected["selections"]
        assert explanation.reasons and explanation.summary() and hexp.to_html(explanation)


def test_predict_uses_a_version_1_cache(tmp_path):
    def ask(texts):
        pytest.fail("The answer was stored.")

    model = hexp.load(ask, labels=["no", "yes"], cache=shutil.copytree(V2 / "cache", tmp_path / "cache"))
    assert model.predict(["good"]).tolist() == [[0.25, 0.75]]


def test_score_reads_a_stored_study():
    assert hexp.sheets.score(V1 / "study").coherence["coherence"].tolist() == [0.5]


def test_results_read_opens_versions_1_and_2():
    assert Results.read(V1 / "results").rows["calls"].tolist() == [20]
    (row,) = Results.read(V2 / "results").rows.to_dict("records")
    assert (row["method"], row["method_version"], row["calls"]) == ("loo", 1, 51)


@pytest.mark.parametrize("example", ["v1/cnn", "v1/attbilstm", "v1/decomposable-attention", "v3/cnn"])
def test_load_restores_a_stored_network(example, tmp_path):
    """The tensors' names and shapes are stored, and their values are a formula."""
    directory = shutil.copytree(V1.parent / example, tmp_path / "model")
    expected = json.loads((directory / "expected.json").read_text())
    save_file(generate_weights(expected["shapes"]), directory / "model.safetensors")
    text = expected["text"] if isinstance(expected["text"], str) else tuple(expected["text"])
    explanation = hexp.explain(hexp.load(directory), text, "sffa", centre=False)
    assert [explanation.probability, *explanation.word_scores] == pytest.approx(expected["outputs"], abs=1e-5)


@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
def test_train_resumes_a_stored_checkpoint_to_the_same_model(tmp_path, version):
    expected = json.loads((V1 / "checkpoint.json").read_text())
    directory = shutil.copytree(version / "checkpoint", tmp_path / "model")
    for _ in ("resumed", "loaded"):
        model = hexp.train(**expected["call"], epochs=2, out=directory)
        assert [row["loss"] for row in model.history] == pytest.approx(expected["losses"], abs=1e-5)
        assert model.predict(["good day", "so bad"]) == pytest.approx(np.array(expected["outputs"]), abs=1e-5)


def test_train_resumes_a_version_3_checkpoint_to_the_model_of_an_uninterrupted_run(tmp_path):
    call = json.loads((V1 / "checkpoint.json").read_text())["call"]
    directory = shutil.copytree(V1.with_name("v3") / "checkpoint", tmp_path / "model")
    (stored_epoch,) = checkpoint.read_metadata(directory / checkpoint.FILENAME)["history"]
    resumed, expected = (hexp.train(**call, epochs=2, out=out) for out in (directory, None))
    assert resumed.history[0] == stored_epoch
    assert resumed.predict(["good day", "so bad"]) == pytest.approx(expected.predict(["good day", "so bad"]), abs=1e-5)


def generate_weights(shapes):
    return {name: np.sin(np.arange(np.prod(shape), dtype="f4") * 2.3).reshape(shape) for name, shape in shapes.items()}

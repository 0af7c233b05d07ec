"""Jobs, the call budget, and stopping when the model fails."""

import itertools

import numpy as np
import pytest

import hexp
from hexp.methods.explainer import Explainer
from hexp.metrics.evaluation import parse_metrics
from hexp.models import devices
from hexp.runs import FailedRows
from hexp.runs.job import Job, Step, Task
from tests.toys import load_toy_model, score_by_hash

TEXTS = [f"text {i} has more words" for i in range(20)]
MANY_TEXTS = [f"text {i}" for i in range(500)]


def test_job_searches_in_each_steps_precision_and_measures_in_float32(tiny_model, monkeypatch):
    monkeypatch.setattr(devices, "supports_bfloat16", lambda device: True)
    model = tiny_model()
    metrics = parse_metrics(model, ["aopc_del_20"])
    explainer = Explainer.create(model, "loo")
    job = Job({"bf16": Step(explainer, metrics, search_in_bfloat16=True), "fp32": Step(explainer, metrics)})
    results = list(job.process(model, [[Task(row, TEXTS[row], row, None, ("bf16", "fp32")) for row in range(2)]]))
    assert [(result.row, result.precision) for result in results] == list(
        itertools.product(range(2), ["bfloat16", "float32"])
    )
    expected = hexp.explain(model, TEXTS[0], "loo")
    assert results[1].explanation.word_scores == pytest.approx(expected.word_scores, abs=1e-6)
    assert results[0].explanation.word_scores != pytest.approx(expected.word_scores, abs=1e-6)
    explanation = results[0].explanation
    (position,) = explanation.select(1)
    remaining_words = explanation.words[:position] + explanation.words[position + 1 :]
    outputs = model.predict([TEXTS[0], " ".join(remaining_words)])[:, model.labels.index(explanation.target)]
    assert results[0].values["aopc_del_20"] == pytest.approx(outputs[0] - outputs[1], abs=1e-6)


@pytest.mark.parametrize(
    ("uses_gpu", "expected"), [(False, [1, 2, 4, 8, 16, 16]), (True, [32, 64, 128, 256, 512, 512])]
)
def test_iter_chunks_doubles_the_size_up_to_the_devices_limit(uses_gpu, expected):
    job = Job({"loo": Step(Explainer.create(load_toy_model(score_by_hash), "loo"))}, uses_gpu=uses_gpu)
    tasks = [Task(row, "a short text", row, None, ("loo",)) for row in range(sum(expected))]
    assert list(map(len, job.iter_chunks(tasks))) == expected


class ThresholdEstimator:
    """Its `predict` disagrees with the larger probability, and fails on one text."""

    classes_ = ("no", "yes")

    def __init__(self):
        self.predict_count = 0

    def predict_proba(self, texts):
        return [[1 - probability, probability] for probability in map(score_by_hash, texts)]

    def predict(self, texts):
        self.predict_count += 1
        if "invalid" in texts:
            raise ValueError("invalid text")
        return ["yes" if score_by_hash(text) > 0.1 else "no" for text in texts]


def test_job_calls_an_estimators_predict_once_for_a_chunk_and_isolates_its_error():
    estimator = ThresholdEstimator()
    model = hexp.load(estimator)
    expected = estimator.predict(TEXTS)
    job = Job({"loo": Step(Explainer.create(model, "loo"))})
    tasks = [Task(row, text, row, None, ("loo",)) for row, text in enumerate([*TEXTS, "invalid"])]
    estimator.predict_count = 0
    assert [result.explanation.predicted for result in job.process(model, [tasks[:-1]])] == expected
    assert estimator.predict_count == 1
    *successes, failure = job.process(model, [tasks])
    assert [result.explanation.predicted for result in successes] == expected
    assert "invalid text" in failure.error


def test_total_calls_is_logged_enforced_and_resumable(tmp_path, caplog):
    model = load_toy_model(score_by_hash)
    with pytest.warns(UserWarning, match="leaves 12 texts"):
        assert len(hexp.explain_many(model, TEXTS, "loo", total_calls=50, out=tmp_path)) == 8
    assert "about 120 model calls for 20 texts" in caplog.text
    assert len(model.function.texts) == 48
    assert len(hexp.explain_many(model, TEXTS, "loo", total_calls=88, out=tmp_path)) == 20
    assert model.predict(MANY_TEXTS).shape == (500, 2)


def test_total_calls_stops_a_method_with_no_estimate():
    model = load_toy_model(score_by_hash)
    with pytest.raises(hexp.InputError, match="total_calls=10"):
        hexp.explain_many(
            model, TEXTS, lambda value, count: value(np.tri(count)) + value(np.eye(count)), total_calls=10
        )
    assert len(model.function.texts) <= 10


def test_total_calls_covers_the_check_of_saved_rows(tmp_path):
    hexp.explain_many(load_toy_model(score_by_hash), TEXTS, "loo", out=tmp_path)
    model = load_toy_model(score_by_hash)
    with pytest.raises(hexp.InputError, match="does not cover checking"):
        hexp.explain_many(model, TEXTS, "loo", total_calls=5, out=tmp_path)
    assert len(model.function.texts) <= 5


def test_a_method_that_rejects_every_text_stops_the_job(tmp_path):
    with pytest.raises(hexp.InputError, match=r"every text.*pad token"):
        hexp.compare(load_toy_model(score_by_hash), TEXTS, ["loo"], ["aopc_pad_20"], out=tmp_path)
    assert len(hexp.compare(load_toy_model(score_by_hash), TEXTS, ["loo"], ["aopc_del_20"], out=tmp_path)) == 20


@pytest.mark.parametrize("success_count", [0, 1, 40])
@pytest.mark.parametrize("error_type", [OSError, hexp.InputError])
def test_an_outage_stops_the_job_whatever_its_messages(tmp_path, success_count, error_type):
    request_ids = itertools.count()
    attempted = set()

    def failing_service(text):
        if text in MANY_TEXTS[success_count:]:
            attempted.add(text)
            raise error_type(f"503, request {next(request_ids)}")
        return score_by_hash(text)

    with pytest.raises(hexp.InputError, match="503, request"):
        hexp.explain_many(load_toy_model(failing_service), MANY_TEXTS, "loo", out=tmp_path)
    assert 8 <= len(attempted) <= 24
    assert len(hexp.read(tmp_path)) == success_count
    assert len(hexp.explain_many(load_toy_model(score_by_hash), MANY_TEXTS[:60], "loo", out=tmp_path)) == 60


def test_consecutive_rows_that_always_fail_do_not_block_a_rerun(tmp_path):
    def failing_on_some(text):
        if text in MANY_TEXTS[5:17]:
            raise OSError("filtered")
        return score_by_hash(text)

    arguments = (load_toy_model(failing_on_some), MANY_TEXTS[:30], "loo")
    with pytest.raises(hexp.InputError, match="8 consecutive failures"):
        hexp.explain_many(*arguments, out=tmp_path)
    for _ in range(2):
        with pytest.warns(FailedRows, match="12 of 30"):
            assert len(hexp.explain_many(*arguments, out=tmp_path)) == 18
    assert len((tmp_path / "explanations.jsonl").read_text().splitlines()) == 30


def test_consecutive_texts_over_max_calls_do_not_stop_the_job():
    with pytest.warns(FailedRows, match="20 of 22"):
        assert len(hexp.explain_many(load_toy_model(score_by_hash), ["a", *TEXTS, "b"], "loo", max_calls=4)) == 2


def test_total_calls_plans_and_counts_masked_texts_for_a_zero_shot_model(tiny, caplog):
    module, tokenizer = tiny(id2label={0: "contradiction", 1: "neutral", 2: "entailment"}, num_labels=3)
    model = hexp.load(module, tokenizer=tokenizer, task="zero-shot", labels=list("abcde"))
    with pytest.warns(UserWarning, match="leaves 17 texts"):
        run = hexp.explain_many(model, TEXTS, "loo", total_calls=20)
    assert "about 120 model calls" in caplog.text
    assert sum(explanation.calls for explanation in run) == 18


def test_total_calls_counts_retries(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    requests = []

    def time_out_twice(texts):
        requests.append(texts)
        if len(requests) % 3:
            raise TimeoutError
        return [[0.4, 0.6]]

    model = hexp.load(time_out_twice, labels=["no", "yes"], retries=3)
    with pytest.warns(UserWarning, match="leaves 19 texts"):
        hexp.explain_many(model, TEXTS, "loo", total_calls=25)
    assert 18 <= len(requests) <= 25


@pytest.mark.filterwarnings("ignore:total_calls")
def test_reruns_finish_when_the_saved_texts_outnumber_total_calls(tmp_path):
    model = load_toy_model(score_by_hash)
    for _ in range(12):
        run = hexp.explain_many(model, MANY_TEXTS[:60], "loo", out=tmp_path, total_calls=30)
    assert len(run) == 60


def test_total_calls_that_covers_only_predictions_returns_them():
    options = {"labels": ["no"] * 20, "only": "errors", "total_calls": 10}
    with pytest.warns(UserWarning, match="texts unfinished"):
        run = hexp.explain_many(load_toy_model(lambda text: 0.9), TEXTS, **options)
    assert (len(run), len(run.predictions)) == (0, 10)

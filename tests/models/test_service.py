"""A paid, flaky service, as a mock server on the loopback interface."""

import json
import pickle
import shutil
import time
from dataclasses import dataclass
from email.utils import formatdate
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import tenacity
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import hexp
from hexp.models.backends.base import CallBudgetExhausted
from hexp.models.hashing import hash_estimator
from tests.models.helpers import fit_text_estimator, score_sentiment, serve_on_loopback
from tests.toys import LABELS, load_toy_model, score_by_hash

TEXTS = ["not a good day", "a very bad day", "so so"]
FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


class ServiceHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.request_count += 1
        if server.should_fail(server.request_count) or text in server.rejected_texts:
            self.send_response(429)
            if server.retry_after is not None:
                self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            return
        server.billed_texts.append(text)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(score_by_hash(text)).encode())

    def log_message(self, *arguments):
        pass


def request_scores(url, texts):
    scores = []
    for text in texts:
        with build_opener(ProxyHandler({})).open(url, json.dumps(text).encode()) as response:
            scores.append(json.load(response))
    return scores


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr("hexp.models.backends.service.BACKOFF", tenacity.wait_none())
    with serve_on_loopback(ServiceHandler) as server:
        server.request_count = 0
        server.billed_texts = []
        server.rejected_texts = []
        server.should_fail = lambda request_number: False
        server.retry_after = None
        server.load = partial(hexp.load, partial(request_scores, server.url), labels=LABELS)
        yield server


def test_load_sends_no_request(service, tmp_path):
    service.load(retries=2, cache=tmp_path)
    with pytest.raises(hexp.InputError, match="labels="):
        service.load(retries=2, labels=None)
    assert service.request_count == 0


def test_retries_give_same_run_and_pay_once(service):
    service.should_fail = lambda request_number: request_number % 3
    run = hexp.explain_many(service.load(retries=2), TEXTS, "he-loo")
    expected_run = hexp.explain_many(load_toy_model(score_by_hash), TEXTS, "he-loo")
    assert [explanation.groups for explanation in run] == [explanation.groups for explanation in expected_run]
    assert len(service.billed_texts) == len(set(service.billed_texts))


def test_cache_keeps_outputs_received_before_failure(service, tmp_path):
    service.should_fail = lambda request_number: request_number > 5
    with pytest.raises(HTTPError):
        hexp.explain(service.load(retries=1, cache=tmp_path), TEXTS[0], "he-loo")
    assert (len(service.billed_texts), service.request_count) == (5, 7)
    service.should_fail = lambda request_number: False
    explanation = hexp.explain(service.load(cache=tmp_path), TEXTS[0], "he-loo")
    assert len(service.billed_texts) == len(set(service.billed_texts)) == explanation.calls


def test_call_limit_counts_failed_requests(service):
    service.should_fail = lambda request_number: request_number % 3
    model = service.load(retries=5)
    with model.backend.limit_calls(20), pytest.raises(CallBudgetExhausted):
        model.predict([str(number) for number in range(20)])
    assert service.request_count == 20


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_waits_for_retry_after(service, monkeypatch, is_date):
    waits = []
    monkeypatch.setattr("tenacity.nap.time.sleep", waits.append)
    service.retry_after = formatdate(time.time() + 600, usegmt=True) if is_date else "600"
    service.should_fail = lambda request_number: request_number == 1
    assert service.load(retries=5).predict(["a"])[0, 1] == score_by_hash("a")
    assert max(waits) == pytest.approx(600, abs=60 if is_date else 0)


def test_retry_after_of_a_day_raises_at_once(service):
    service.retry_after = "86400"
    service.should_fail = lambda request_number: True
    with pytest.raises(HTTPError):
        service.load(retries=5).predict(["a"])
    assert service.request_count == 1


@pytest.mark.parametrize("failure_count", [1, 100])
def test_outage_on_empty_text_is_reported_as_outage(service, failure_count):
    service.should_fail = lambda request_number: request_number <= failure_count
    with pytest.raises(HTTPError):
        service.load(retries=0).predict([""])


def test_rejection_of_empty_text_is_diagnosed(service):
    service.rejected_texts = [""]
    with pytest.raises(hexp.InputError, match="cannot take the empty text"):
        service.load(retries=0).predict([""])


def test_cache_does_not_keep_hard_labels(tmp_path):
    row = [0, 1]

    def classify(texts):
        return [row] * len(texts)

    with pytest.raises(hexp.InputError, match="hard labels"):
        hexp.load(classify, labels=LABELS, cache=tmp_path).predict(TEXTS)
    row = [0.25, 0.75]
    assert hexp.load(classify, labels=LABELS, cache=tmp_path).predict(TEXTS).tolist() == [row] * 3


def test_cache_rejects_other_labels_and_names(service, tmp_path):
    service.load(cache=tmp_path, name="small")
    with pytest.raises(hexp.InputError, match="`labels` was"):
        service.load(labels=LABELS[::-1], cache=tmp_path, name="small")
    with pytest.raises(hexp.InputError, match=r"`name` was 'small'.*different `cache`"):
        service.load(cache=tmp_path, name="large")


def create_closure(setting):
    return lambda texts: [score_by_hash((setting, text)) for text in texts]


def score_with_options(texts, options):
    return [score_by_hash((options, text)) for text in texts]


def create_partial(setting):
    return partial(score_with_options, options={"setting": setting})


def create_global_reader(setting):
    return eval(
        "lambda texts: [hashed((SETTING, text)) for text in texts]", {"hashed": score_by_hash, "SETTING": setting}
    )


def create_literal_reader(setting):
    namespace = {"hashed": score_by_hash}
    exec(f"def ask(texts): return [hashed(({setting!r}, text)) for text in texts]", namespace)
    return namespace["ask"]


class Client:
    def __init__(self, setting):
        self.setting = setting
        self.request_count = 0

    def __call__(self, texts):
        self.request_count += 1
        return [score_by_hash((self.setting, text)) for text in texts]


@pytest.mark.parametrize(("setting", "other_setting"), [("small", "large"), (0.2, 0.7), (1, 2)])
@pytest.mark.parametrize(
    "create_function", [create_closure, create_partial, create_global_reader, create_literal_reader, Client]
)
def test_cache_rejects_function_with_other_bound_arguments(create_function, setting, other_setting, tmp_path):
    load = partial(hexp.load, labels=LABELS, cache=tmp_path)
    model = load(create_function(setting))
    model.predict(["a"])
    load(model.function)
    load(create_function(setting))
    with pytest.raises(hexp.InputError, match="other bound arguments"):
        load(create_function(other_setting))
    assert load(create_function(other_setting), name=model.name).name == model.name


def test_cache_stores_classes_that_estimator_predicts(tmp_path, monkeypatch):
    estimator = fit_text_estimator(LogisticRegression())
    first = hexp.explain(hexp.load(estimator, cache=tmp_path), "very cold soup")
    monkeypatch.setattr(LogisticRegression, "decision_function", lambda *arguments: pytest.fail("It is cached."))
    assert hexp.explain(hexp.load(estimator, cache=tmp_path), "very cold soup") == first


def test_cache_gives_each_estimator_its_own_outputs(tmp_path):
    first = fit_text_estimator(LogisticRegression())
    second = fit_text_estimator(LogisticRegression(), ["bad", "good", "good"])
    for estimator in (first, second):
        model = hexp.load(estimator, cache=tmp_path)
        assert model.predict(["cold"]) == pytest.approx(estimator.predict_proba(["cold"]))
    second.fit(["cold", "warm"], ["bad", "good"])
    assert model.predict(["cold"]) == pytest.approx(second.predict_proba(["cold"]))


def test_hash_estimator_is_equal_for_equal_fits():
    estimator = fit_text_estimator(LogisticRegression())
    expected = hash_estimator(estimator)
    estimator.predict(["cold"])
    assert hash_estimator(estimator) == hash_estimator(pickle.loads(pickle.dumps(estimator))) == expected
    assert hash_estimator(fit_text_estimator(LogisticRegression())) == expected


@pytest.mark.parametrize("is_writable", [True, False])
def test_pickled_model_works_without_cache_directory(service, tmp_path, is_writable):
    model = service.load(cache=tmp_path / "disk" / "cache")
    model.predict(["a"])
    serialized = pickle.dumps(model)
    shutil.rmtree(tmp_path / "disk")
    if not is_writable:
        (tmp_path / "disk").touch()
    assert pickle.loads(serialized).predict(["a", "b"])[:, 1].tolist() == [score_by_hash("a"), score_by_hash("b")]
    assert service.billed_texts == ["a", "b"]
    assert (tmp_path / "disk" / "cache" / "cache.json").exists() == is_writable


def test_resume_sends_no_request_for_cached_run(service, tmp_path):
    for _ in range(2):
        request_count = service.request_count
        hexp.explain_many(service.load(cache=tmp_path / "cache"), TEXTS, "loo", out=tmp_path / "run")
    assert service.request_count == request_count


@pytest.mark.parametrize("release_directory", ["v2", "v3"])
def test_stored_cache_opens(release_directory, tmp_path):
    def ask(texts):
        pytest.fail("The output is stored.")

    directory = shutil.copytree(FORMATS_DIRECTORY / release_directory / "cache", tmp_path / "cache")
    for _ in range(2):
        assert hexp.load(ask, labels=LABELS, cache=directory).predict(["good"]).tolist() == [[0.25, 0.75]]


def test_load_rejects_cache_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hexp.InputError, match="writable directory"):
        hexp.load(score_sentiment, labels=LABELS, cache=tmp_path / "file")


OUTPUTS_BY_MODEL_ID = {"a": [0.9, 0.1], "b": [0.2, 0.8]}
MODEL_ID = "a"


@dataclass(slots=True)
class SlottedClient:
    model_id: str

    def __call__(self, texts):
        return [OUTPUTS_BY_MODEL_ID[self.model_id]] * len(texts)


class RequestBuildingClient:
    def __init__(self, model_id):
        self.model_id = model_id

    def __call__(self, texts):
        request = SimpleNamespace()
        request.model_id = self.model_id
        return [OUTPUTS_BY_MODEL_ID[request.model_id]] * len(texts)


def create_client_with_class_attribute(model_id):
    return type("Client", (), {"model_id": model_id, "__call__": SlottedClient.__call__})()


def classify_with_global_model_id(texts):
    return [OUTPUTS_BY_MODEL_ID[MODEL_ID]] * len(texts)


@pytest.mark.parametrize("create_client", [SlottedClient, RequestBuildingClient, create_client_with_class_attribute])
def test_cache_rejects_a_client_with_another_model_id(tmp_path, create_client):
    for _ in range(2):
        hexp.load(create_client("a"), labels=LABELS, cache=tmp_path).predict(["text"])
    with pytest.raises(hexp.InputError, match="other bound arguments"):
        hexp.load(create_client("b"), labels=LABELS, cache=tmp_path)


def test_service_rejects_a_global_string_that_changed_after_loading(tmp_path, monkeypatch):
    model = hexp.load(classify_with_global_model_id, labels=LABELS, cache=tmp_path)
    model.predict(["one"])
    monkeypatch.setitem(globals(), "MODEL_ID", "b")
    with pytest.raises(hexp.InputError, match=r"global MODEL_ID .* has changed"):
        model.predict(["two"])


def test_cache_separates_the_margins_of_two_multi_label_estimators(tmp_path):
    texts = ["warm soup", "cold soup", "cold bread", "warm bread"]
    indicators = np.array([[1, 1], [0, 1], [0, 0], [1, 0]])
    for targets in (indicators, 1 - indicators):
        estimator = make_pipeline(CountVectorizer(), OneVsRestClassifier(LinearSVC())).fit(texts, targets)
        assert np.array_equal(hexp.load(estimator, cache=tmp_path).predict(texts) > 0.5, targets)

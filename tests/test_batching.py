"""Batches that are shared between texts, on a CPU and with the pipelining for a GPU."""

from functools import partial

import numpy as np
import pytest

import hexp
from hexp.batching import iter_with_shared_batches
from hexp.models.backends.base import Backend
from hexp.models.backends.torch_backend import TorchBackend
from hexp.progress import ignore_progress
from tests.toys import load_toy_model, score_by_hash

TEXTS = [" ".join(["good", "plot", "not", "bad", "dull", "film"][: 2 + index % 5]) + f" {index}" for index in range(40)]


def run_as_one_chunk(functions):
    return list(iter_with_shared_batches([functions]))


def request_texts(model, texts, run):
    try:
        return [run(model, [text], ignore_progress)[0, 1] for text in texts]
    except ZeroDivisionError:
        return None


def test_iter_with_shared_batches_prepares_the_next_batch_before_waiting_for_a_gpu(monkeypatch):
    monkeypatch.setattr(Backend, "is_asynchronous", True)
    events = []
    model = load_toy_model(lambda text: events.append(f"wait {text}") or 0.5, batch_size=2)

    def prepare_and_request(text, run):
        events.append(f"prepare {text}")
        request_texts(model, [text], run)

    run_as_one_chunk([partial(prepare_and_request, text) for text in "abcde"])
    expected = "prepare a,prepare b,prepare c,prepare d,wait a,wait b,prepare e,wait c,wait d,wait e"
    assert events == expected.split(",")


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_iter_with_shared_batches_returns_results_in_order_and_isolates_an_error(monkeypatch, is_asynchronous):
    monkeypatch.setattr(Backend, "is_asynchronous", is_asynchronous)
    model = load_toy_model(lambda text: 1 / 0 if text == "error" else score_by_hash(text), batch_size=3)
    requests = [TEXTS[:7], [], ["a", "error"], *(TEXTS[index : 2 * index] for index in range(1, 9))]
    results = run_as_one_chunk([partial(request_texts, model, texts) for texts in requests])
    assert results == [None if "error" in texts else list(map(score_by_hash, texts)) for texts in requests]


def test_iter_with_shared_batches_isolates_an_error_while_a_batch_is_submitted(tiny_model):
    model = tiny_model()
    (valid_row,) = model.encoding.build_rows("a good film")
    invalid_row = np.full_like(valid_row, 10**6)

    def request_row(row, run):
        try:
            return run(model, [row], ignore_progress).shape
        except IndexError:
            return None

    functions = [partial(request_row, row) for row in (valid_row, invalid_row, valid_row)]
    assert run_as_one_chunk(functions) == [(1, 2), None, (1, 2)]


def test_iter_with_shared_batches_starts_a_function_of_the_next_chunk_as_each_result_is_yielded():
    events = []

    def predict(texts):
        events.append("".join(texts))
        return [[0.5, 0.5]] * len(texts)

    model = hexp.load(predict, labels=["no", "yes"])
    events.clear()
    chunks = [[partial(request_texts, model, texts) for texts in chunk] for chunk in (["a", "bcde"], ["fg", "h"])]
    for result in iter_with_shared_batches(chunks):
        events.append(len(result))
    # "fg" shares its batches with "bcde". Its result waits for that one, so "h" starts only then.
    assert events == ["ab", "c", 1, "df", "eg", 4, 2, "h", 1]


def test_iter_with_shared_batches_ends_unfinished_functions_when_it_is_closed():
    model = load_toy_model(score_by_hash)
    ended = []

    def request_and_record(texts, run):
        try:
            request_texts(model, texts, run)
        finally:
            ended.append(texts)

    results = iter_with_shared_batches([[partial(request_and_record, texts) for texts in ("a", "bcdef")]])
    next(results)
    assert ended == ["a"]
    results.close()
    assert ended == ["a", "bcdef"]


def test_explain_many_inspects_the_module_a_number_of_times_that_does_not_grow_with_the_texts(tiny_model, monkeypatch):
    model = tiny_model()
    inspections = []
    monkeypatch.setattr(TorchBackend, "inspect_model", lambda backend: inspections.append(backend))
    hexp.explain_many(model, TEXTS[:1], "loo")
    single_text_count = len(inspections)
    hexp.explain_many(model, TEXTS, "loo")
    assert len(inspections) == 2 * single_text_count


@pytest.mark.parametrize("method", ["he-loo", "lime"])
def test_explain_many_on_a_simulated_gpu_equals_explain_on_the_cpu(tiny_model, monkeypatch, method):
    model = tiny_model()
    expected = [hexp.explain(model, text, method).word_scores for text in TEXTS]
    monkeypatch.setattr(TorchBackend, "is_on_cpu", False)
    model.batch_size = 50
    actual = [explanation.word_scores for explanation in hexp.explain_many(model, TEXTS, method)]
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-5)

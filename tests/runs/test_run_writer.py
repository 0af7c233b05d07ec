"""Repeating a call with the same `out`: finished work is kept, and is never mixed with other work."""

import copy
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import hexp
from hexp.methods.registry import MethodSpec
from hexp.runs import run_writer
from tests.toys import LABELS, load_toy_model, score_by_hash, score_by_keywords

TEXTS = [f"text {i} has more words" for i in range(20)]
ROOT = Path(__file__).parents[2]
STOP_WORDS = set()
pytestmark = pytest.mark.filterwarnings("ignore::hexp.runs.FailedRows")


def rerun(texts, directory, **options):
    """Return the run, which must equal a fresh one, and the numbers in the texts that were explained for it."""
    model = load_toy_model(score_by_hash)
    run = hexp.explain_many(model, texts, "loo", out=directory, **options)
    fresh_run = hexp.explain_many(load_toy_model(score_by_hash), texts, "loo", **options)
    assert list(run) == list(hexp.read(directory)) == list(fresh_run)
    assert run.failures == fresh_run.failures
    masked_texts = set(model.function.texts) - set(texts)
    counts = Counter(int(word) for text in masked_texts for word in text.split() if word.isdigit())
    return run, {number for number, count in counts.items() if count > 1}  # The identity check masks a text once.


def test_rerun_explains_only_fixed_and_added_rows(tmp_path):
    assert rerun([*TEXTS[:2], "", *TEXTS[3:5]], tmp_path)[1] == {0, 1, 3, 4}
    assert rerun(TEXTS[:5], tmp_path)[1] == {2}
    assert rerun(TEXTS[:6], tmp_path)[1] == {5}
    assert rerun([TEXTS[7], *TEXTS[5::-1], TEXTS[0]], tmp_path, labels=[0, 1] * 4, ids=list("abcdefgh"))[1] == {7}


def test_rerun_keeps_a_text_that_leaves_the_input(tmp_path):
    rerun(TEXTS[:4], tmp_path)
    with pytest.warns(UserWarning, match="2 saved texts are no longer"):
        assert len(rerun(TEXTS[1:3], tmp_path)[0]) == 2
    assert rerun(TEXTS[:4], tmp_path)[1] == set()


@pytest.mark.filterwarnings("ignore:.*no longer in the input")
@pytest.mark.parametrize("seed", range(3))
def test_random_reruns_equal_fresh_runs_and_explain_no_text_twice(tmp_path, seed):
    rng = random.Random(seed)
    explained = set()
    for _ in range(12):
        texts = [TEXTS[0], *rng.choices([*TEXTS[:10], "", None], k=rng.randrange(8))]
        labels = ["yes", *rng.choices(["yes", "no", None, "typo"], k=len(texts) - 1)]
        ids = rng.choice([None, rng.choices("abc", k=len(texts))])
        _, numbers = rerun(texts, tmp_path, labels=labels, ids=ids, only=rng.choice([None, "errors"]))
        assert not numbers & explained
        explained |= numbers


def test_rerun_with_gold_as_the_target_follows_the_labels(tmp_path):
    model = load_toy_model(score_by_keywords)
    texts = ["good", "bad", "good"]
    run = hexp.explain_many(model, texts, target="gold", labels=["no", "no", None], out=tmp_path)
    assert ([explanation.target for explanation in run], run.failures[0].row) == (["no", "no"], 2)
    with pytest.warns(UserWarning, match="no longer"):
        run = hexp.explain_many(model, texts, target="gold", labels=["no", "yes", "yes"], out=tmp_path)
    assert [(explanation.text, explanation.target) for explanation in run] == list(zip(texts, ["no", "yes", "yes"]))


def test_rerun_after_a_full_disk_computes_only_the_rest(tmp_path, monkeypatch):
    append_json_line = run_writer.append_json_line

    def append_until_full(path, data):
        if data["row"] == 15:
            with path.open("a") as file:
                file.write(json.dumps(data)[:50])
            raise OSError(28, "No space left on device")
        append_json_line(path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(run_writer, "append_json_line", append_until_full)
        rerun(TEXTS, tmp_path)
    assert len(hexp.read(tmp_path)) == 15
    assert rerun(TEXTS, tmp_path)[1] == set(range(15, 20))


def test_rerun_after_sigkill_equals_an_uninterrupted_run(tmp_path):
    script = f"""
import sys, time, hexp
from tests.toys import load_toy_model, score_by_hash
model = load_toy_model(lambda text: time.sleep(0.001) or score_by_hash(text))
hexp.explain_many(model, {TEXTS * 6}, "he-lime", samples=20, out=sys.argv[1])
"""
    path = tmp_path / "explanations.jsonl"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT) as process:
        while process.poll() is None and (not path.exists() or path.stat().st_size < 10_000):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < len(hexp.read(tmp_path)) < 120
    explain = partial(hexp.explain_many, load_toy_model(score_by_hash), TEXTS * 6, "he-lime", samples=20)
    assert list(explain(out=tmp_path)) == list(explain())


def test_two_writers_cannot_share_a_directory(tmp_path):
    def start_another_run(text):
        hexp.explain_many(load_toy_model(score_by_hash), ["a"], out=tmp_path)

    with pytest.raises(hexp.InputError, match="Another process"):
        hexp.explain_many(load_toy_model(start_another_run), ["a"], out=tmp_path)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_stored_run_of_every_version_resumes(tmp_path, version):
    directory = shutil.copytree(ROOT / "tests" / "formats" / version / "run", tmp_path / "run")
    stored = hexp.read(directory)
    # A run of an earlier version of its method is rejected, so the version is pinned to test the format alone.
    method = copy.replace(MethodSpec.resolve(stored.settings["method"]), version=stored[0].method_version)
    options = {"method": method} | ({"samples": stored.settings["samples"]} if "samples" in stored.settings else {})
    texts = ["a new text", *(explanation.text for explanation in stored)]
    run = hexp.explain_many(load_toy_model(score_by_keywords), texts, out=directory, **options)
    expected = [copy.replace(explanation, id=row, gold=None) for row, explanation in enumerate(stored, start=1)]
    assert (run[0].text, run[1:], run.failures) == ("a new text", expected, [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "he-loo"}, "`method` was 'lime'"),
        ({"method": copy.replace(MethodSpec.resolve("lime"), version=9)}, "version 1 of lime, whose algorithm"),
        ({"samples": 9}, "`samples` was 20 and is now 9"),
        ({"seed": 1}, "`seed`"),
        ({"texts": TEXTS[4:7]}, "none of its saved texts"),
        ({"model": load_toy_model(lambda text: 0.3)}, "not the one that was explained"),
        ({"model": hexp.load(load_toy_model(score_by_hash).function, labels=LABELS[::-1])}, "`classes`"),
    ],
)
def test_rerun_with_other_settings_is_rejected_and_changes_no_file(tmp_path, change, message):
    arguments = {
        "model": load_toy_model(score_by_hash),
        "texts": TEXTS[:3],
        "method": "lime",
        "samples": 20,
        "out": tmp_path,
    }
    hexp.explain_many(**arguments)
    contents = {path: path.read_bytes() for path in tmp_path.glob("*.json*")}
    if change.get("method") == "he-loo":
        del arguments["samples"]
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain_many(**arguments | change)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.json*")} == contents


def test_rerun_with_changed_weights_is_rejected(tiny_model, tmp_path):
    model = tiny_model()
    hexp.explain_many(model, TEXTS[:2], out=tmp_path)
    model.backend.embedding.weight.data[-1, 0] += 1
    with pytest.raises(hexp.InputError, match="weights"):
        hexp.explain_many(model, TEXTS[:2], out=tmp_path)


@pytest.mark.filterwarnings("ignore::hexp.methods.UnseenWords")
@pytest.mark.parametrize("has_model_hash", [True, False], ids=["version 3", "version 2"])
@pytest.mark.parametrize(
    ("first_options", "changed_options"),
    [
        ({}, {"windows": "mean"}),
        ({"task": "zero-shot", "labels": ["good", "bad"], "template": "it is {}"}, {"template": "never {} at all"}),
    ],
    ids=["windows", "template"],
)
def test_rerun_with_other_load_options_is_rejected(tiny, tmp_path, has_model_hash, first_options, changed_options):
    module, tokenizer = tiny(max_position_embeddings=16, id2label={0: "contradiction", 1: "entailment"})
    texts = ["a good film " * 8, "a bad film"]
    load = partial(hexp.load, module, tokenizer=tokenizer, **first_options)
    hexp.explain_many(load(), texts, "loo", out=tmp_path)
    if not has_model_hash:
        path = tmp_path / "explanations.jsonl"
        path.write_text(path.read_text().replace('"model_hash"', '"ignored"'))
    assert len(hexp.explain_many(load(), texts, "loo", out=tmp_path)) == 2
    with pytest.raises(hexp.InputError, match="not the one that was explained"):
        hexp.explain_many(load(**changed_options), texts, "loo", out=tmp_path)


def test_rerun_with_a_function_that_changed_on_one_row_is_rejected(tmp_path):
    texts = [TEXTS[0], "superb", *TEXTS[2:]]
    hexp.explain_many(load_toy_model(lambda text: 0.2), texts, "loo", out=tmp_path)
    with pytest.raises(hexp.InputError, match="superb"):
        hexp.explain_many(load_toy_model(lambda text: 0.9 if "superb" in text else 0.2), texts, "loo", out=tmp_path)


@pytest.mark.parametrize("mean", [0.5, 0.999])
def test_rerun_with_a_noisy_function_resumes(tmp_path, mean):
    rng = np.random.default_rng(0)
    for text_count in (1, 10, 20, 20):
        model = load_toy_model(lambda text: mean + rng.normal(0, 1e-4))
        assert len(hexp.explain_many(model, TEXTS[:text_count], "loo", out=tmp_path)) == text_count


def score_words(words, ignored_words):
    return [0.0 if word in ignored_words else 1.0 for word in words]


def make_closure(ignored_words):
    return lambda words: score_words(words, ignored_words)


def make_partial(ignored_words):
    return partial(score_words, ignored_words=ignored_words)


def make_global_reader(ignored_words):
    STOP_WORDS.clear()
    STOP_WORDS.update(ignored_words)
    return lambda words: list(map(lambda word: float(word not in STOP_WORDS), words))  # noqa: C417


def make_nested_lambda(ignored_words):
    if ignored_words:
        return lambda words: list(map(lambda word: float(word != "13"), words))  # noqa: C417
    return lambda words: list(map(lambda word: float(word != "99"), words))  # noqa: C417


def make_module_reader(ignored_words):
    config = ModuleType("config")
    config.ignored_words = ignored_words
    return lambda words: score_words(words, config.ignored_words)


def make_unpicklable(ignored_words):
    state = {"generator": (word for word in ()), "ignored_words": ignored_words}
    return lambda words: score_words(words, state["ignored_words"])


class LoggingAlgorithm:
    def __init__(self, ignored_words):
        self.ignored_words = ignored_words
        self.log = []

    def __call__(self, words):
        self.log.append(words)
        return score_words(words, self.ignored_words)


@pytest.mark.parametrize(
    "make_algorithm",
    [
        *(make_closure, make_partial, make_global_reader, make_nested_lambda),
        *(make_module_reader, make_unpicklable, LoggingAlgorithm),
    ],
)
def test_rerun_with_a_custom_algorithm_that_changed_on_one_row_is_rejected(tmp_path, make_algorithm):
    model = load_toy_model(score_by_hash)
    algorithm = make_algorithm(set())
    for equivalent in (algorithm, algorithm, make_algorithm(set())):
        assert len(hexp.explain_many(model, TEXTS, equivalent, out=tmp_path)) == 20
    with pytest.raises(hexp.InputError, match="other scores for 'text 13"):
        hexp.explain_many(model, TEXTS, make_algorithm({"13"}), out=tmp_path)


def test_rerun_with_a_custom_algorithm_checks_a_sample_unless_its_code_changed(tmp_path):
    def count_explained_texts(algorithm):
        model = load_toy_model(score_by_hash)
        assert len(hexp.explain_many(model, TEXTS, algorithm, out=tmp_path)) == 20
        return sum(text.isdigit() for text in model.function.texts)

    assert count_explained_texts(lambda value, count: value(np.eye(count))) == 20
    assert count_explained_texts(lambda value, count: value(np.eye(count))) <= 8
    assert count_explained_texts(lambda value, count: value(np.identity(count))) == 20


def test_rerun_with_a_custom_algorithm_that_reads_a_changed_file_is_rejected(tmp_path):
    path = tmp_path / "weight"

    def read_weight(words):
        return [float(path.read_text())] * len(words)

    path.write_text("1")
    hexp.explain_many(load_toy_model(score_by_hash), TEXTS, read_weight, out=tmp_path)
    path.write_text("2")
    with pytest.raises(hexp.InputError, match="other scores"):
        hexp.explain_many(load_toy_model(score_by_hash), TEXTS, read_weight, out=tmp_path)


def test_rerun_does_not_take_a_custom_algorithm_for_the_built_in_method_of_its_name(tmp_path):
    def loo(words):
        return [0.25] * len(words)

    for _ in range(2):
        hexp.explain_many(load_toy_model(score_by_hash), TEXTS[:2], loo, out=tmp_path)
    with pytest.raises(hexp.InputError, match="`method` was 'custom-loo'"):
        hexp.explain_many(load_toy_model(score_by_hash), TEXTS[:2], "loo", out=tmp_path)


def test_rerun_with_an_unseeded_custom_algorithm_resumes(tmp_path):
    def draw_scores(words):
        return np.random.default_rng().random(len(words))

    for text_count in (5, 10):
        assert (
            len(hexp.explain_many(load_toy_model(score_by_hash), TEXTS[:text_count], draw_scores, out=tmp_path))
            == text_count
        )


@pytest.mark.parametrize("name", ["run.json", "predictions.jsonl", "explanations.jsonl"])
def test_explain_many_does_not_change_a_file_that_no_run_wrote(tmp_path, name):
    content = '{"learning_rate": 0.1}'
    (tmp_path / name).write_text(content)
    with pytest.raises(hexp.InputError, match=f"{name}.*Pass a different `out`"):
        hexp.explain_many(load_toy_model(score_by_hash), TEXTS, "loo", out=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {name: content}

"""Example runs and utilities that the tests of the views share."""

import copy
import os
import shutil
import time
from html.parser import HTMLParser

import numpy as np
import pytest

import hexp
from hexp.text import get_segments
from tests.toys import load_toy_model, score_by_keywords

TIMEOUT_SECONDS = 120
"""The limit on waiting for a condition. It is generous, so that a loaded machine does not fail a test."""
POLL_SECONDS = 0.1


def require_program(*names):
    """Return the path of the first of `names` that is installed. If none is, skip the test, or fail it in CI."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    report_missing = pytest.fail if os.environ.get("CI") else pytest.skip
    return report_missing(f"{names[0]} is not installed")


def wait_until(get_result):
    """Poll `get_result` until it returns a true value, and return that."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := get_result()):
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} s"
        time.sleep(POLL_SECONDS)
    return result


class Page(HTMLParser):
    """The tag names, attribute names and text of some HTML."""

    def __init__(self, markup):
        super().__init__()
        self.tags = set()
        self.attributes = set()
        self.text = ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def create_negation_blind_model():
    """Return the toy sentiment model, except that it ignores "not"."""
    return load_toy_model(lambda text: score_by_keywords(text.replace("not", "")), name="old")


def create_topic_model(output="single-label", name="topics", keywords=("rain", "goal", "vote")):
    """Return a model of three classes, each of which is triggered by one of `keywords`."""

    def predict(texts):
        word_lists = [" ".join(get_segments(text)).split() for text in texts]
        logits = np.array([[4.0 * (keyword in words) - 2 for keyword in keywords] for words in word_lists])
        scores = np.exp(logits)
        return scores / (1 + scores if output == "multi-label" else scores.sum(axis=1, keepdims=True))

    return hexp.load(predict, labels=["weather", "sport", "politics"], output=output, name=name)


def create_span_tree():
    """Return Babiker et al.'s example, in which a positive span is part of a negative one."""
    explanation = hexp.explain(load_toy_model(score_by_keywords), "a waste of good", "loo", target="no")
    groups = (
        hexp.Group((2, 3), -0.5, children=((2,), (3,)), label="yes"),
        hexp.Group((1, 2, 3), 0.7, children=((1,), (2, 3)), label="no"),
        hexp.Group((0, 1, 2, 3), 0.6, children=((0,), (1, 2, 3)), label="no"),
    )
    return copy.replace(
        explanation,
        method="sffa",
        groups=groups,
        word_scores=(0.1, 0.9, -0.1, -0.8),
        word_labels=("no", "no", "yes", "yes"),
    )


def create_long_hierarchy(word_count):
    """Return an explanation whose merges add one word at a time, in random order."""
    rng = np.random.default_rng(0)
    text = " ".join(f"w{position}" for position in range(word_count))
    order = rng.permutation(word_count).tolist()
    groups = [
        hexp.Group(
            positions=tuple(sorted(order[:size])),
            score=float(rng.normal()),
            children=(tuple(sorted(order[: size - 1])), (order[size - 1],)),
        )
        for size in range(2, word_count + 1)
    ]
    explanation = hexp.explain(load_toy_model(score_by_keywords), text, "random")
    return copy.replace(explanation, method="he-loo", groups=tuple(groups))


def get_listed_ids(page):
    """Return the integer ids on the current page of the browser's list."""
    captions = page.locator(".hexp-list > * .hexp-muted").all_text_contents()
    return [int(caption.split()[1]) for caption in captions]

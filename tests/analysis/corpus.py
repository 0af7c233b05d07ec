"""A corpus and linear models whose word effects, in log-odds, are their weights."""

import numpy as np
from scipy.special import expit, softmax

import hexp
from tests.toys import load_toy_model

TEXTS = [
    "Good soup",
    "good, good bread",
    "bad soup",
    "good soup via Webform",
    "good bread, (webform).",
    "bad bread webform",
]
GOLD_LABELS = ["yes", "yes", "no", "yes", "yes", "no"]
TOPIC_TEXTS = [f"{keyword} {tag} day{day}" for keyword in ("rain", "goal") for tag in ("tag", "x") for day in range(4)]


def build_model(webform_weight):
    weights = {"good": 2, "bad": -1, "webform": webform_weight}
    return load_toy_model(lambda text: expit(sum(weights.get(word.strip(",.()").lower(), 0) for word in text.split())))


def build_suppressor_model(tag_weight=-9.0):
    """Return a model of three classes, in which "tag" lowers the logit of class c and of no other."""
    weights = {"rain": (3, 0, 0), "goal": (0, 3, 0), "vote": (0, 0, 3), "tag": (0, 0, tag_weight)}

    def predict(texts):
        logits = [np.sum([(0, 0, 0), *(weights.get(word, (0, 0, 0)) for word in text.split())], 0) for text in texts]
        return softmax(logits, axis=1)

    return hexp.load(predict, labels=["a", "b", "c"], name=f"tag weight {tag_weight}")


def build_explanation(effects, target="a", **fields):
    """Return an explanation of a three-class model, from a list of (word, effect)."""
    words, values = zip(*effects)
    starts = [sum(len(word) + 1 for word in words[:position]) for position in range(len(words))]
    defaults = {"predicted": target, "scale": "log-odds", "fidelity": 1.0, "class_count": 3, "method": "he-fast"}
    return hexp.Explanation(
        text=" ".join(words),
        words=words,
        offsets=tuple((start, start + len(word)) for start, word in zip(starts, words)),
        boundary=None,
        target=target,
        probability=0.9,
        word_scores=values,
        word_effects=values,
        **defaults | fields,
    )

"""Record every method's explanations and metrics on fixed models and texts, or compare them with a record.

A refactoring must change no result. Run this with --write before it and with --compare after it. Only the public
interface is used, so one commit's script runs against another commit's package.
"""

import argparse
import json
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import hexp
from hexp.experiments import NLI_MODEL, SST2_MODEL, load_data

SINGLE_TEXTS = ["The plot is not, by any stretch, bad.", "dull but kind"]
PAIRS = [("A dog sleeps.", "No animal rests.")]
LONG_TEXT = " ".join(["the good cast is not bad and the long plot is dull"] * 5)
METRICS = ["aopc_del_20", "comprehensiveness", "sufficiency", "log_ratio_del_20", "cohesion"]
METHOD_OPTIONS: dict[str, dict[str, Any]] = {
    "he-fast": {},
    "he-loo": {},
    "he-lime": {"samples": 40, "layers": 3},
    "sffa": {},
    "loo": {},
    "lime": {"samples": 40},
    "l-shapley": {"radius": 1},
    "c-shapley": {"radius": 1},
    "integrated-gradients": {"steps": 5},
    "hedge": {},
    "acd": {},
    "shap": {"budget": 40},
    "random": {},
}


def score_lexicon(texts: list[str]) -> list[list[float]]:
    """Return class probabilities of a word-count model in which "not" reverses the sign."""
    logits = [
        (text.count("good") - text.count("dull")) * (-1 if "not" in text else 1) + len(text) / 99 for text in texts
    ]
    return [[1 / (1 + math.exp(logit)), 1 / (1 + math.exp(-logit))] for logit in logits]


def train_network(network: str, corpus: str) -> Any:
    """Train a narrow network with the SFFA loss on a generated corpus."""
    data = load_data(corpus, "train").sample(600)
    return hexp.train(network, data.texts, data.labels, sffa=True, width=16, epochs=2, batch_size=32, device="cpu")


MODELS: dict[str, tuple[Callable[[], Any], list[Any]]] = {
    "function": (partial(hexp.load, score_lexicon, labels=["bad", "good"]), [*SINGLE_TEXTS, LONG_TEXT]),
    "cnn": (partial(train_network, "cnn", "demo-reviews"), SINGLE_TEXTS),
    "attbilstm": (partial(train_network, "attbilstm", "demo-reviews"), SINGLE_TEXTS),
    "decomposable-attention": (partial(train_network, "decomposable-attention", "demo-pairs"), PAIRS),
    "distilbert": (partial(hexp.load, SST2_MODEL, device="cpu"), SINGLE_TEXTS),
    "minilm": (partial(hexp.load, NLI_MODEL, device="cpu"), PAIRS),
}


def record_outputs(model_name: str) -> dict[str, Any]:
    """Return one model's explanations and metrics by method and text index. None means that the method is rejected."""
    load_model, texts = MODELS[model_name]
    model = load_model()
    outputs: dict[str, Any] = {}
    for method, options in METHOD_OPTIONS.items():
        for index, text in enumerate(texts):
            try:
                explanation = hexp.explain(model, text, method, **options)
            except hexp.InputError:
                outputs[f"{method}/{index}"] = None
                continue
            metrics = METRICS if method == "he-loo" else METRICS[:-1]
            values = hexp.evaluate(model, explanation, metrics)[metrics].iloc[0].tolist()
            outputs[f"{method}/{index}"] = {"explanation": explanation.to_dict(), "metrics": values}
    return json.loads(json.dumps(outputs))


def find_differences(expected: Any, actual: Any, tolerance: float, path: str) -> Iterator[str]:
    """Yield a line for each recorded value that differs. New keys and the format version are ignored."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in sorted(expected.keys() - {"version"}):
            yield from find_differences(expected[key], actual.get(key), tolerance, f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual)):
            yield from find_differences(expected_item, actual_item, tolerance, f"{path}/{index}")
    elif isinstance(expected, float) and isinstance(actual, float):
        if not np.isclose(expected, actual, rtol=0, atol=tolerance, equal_nan=True):
            yield f"{path}: expected {expected!r}, got {actual!r}"
    elif expected != actual:
        yield f"{path}: expected {expected!r:.80}, got {actual!r:.80}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--write", type=Path, metavar="FILE", help="record the outputs in this JSON file")
    mode.add_argument("--compare", type=Path, metavar="FILE", help="compare the outputs with this record")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tolerance", type=float, default=0.0, help="largest absolute difference (default: 0)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    outputs = {name: record_outputs(name) for name in arguments.models}
    count = sum(output is not None for by_method in outputs.values() for output in by_method.values())
    if arguments.write:
        arguments.write.write_text(json.dumps(outputs), encoding="utf-8")
        print(f"Recorded {count} explanations.")
        return 0
    recorded = json.loads(arguments.compare.read_text(encoding="utf-8"))
    differences = [
        line for name in outputs for line in find_differences(recorded[name], outputs[name], arguments.tolerance, name)
    ]
    print(*differences[:20], f"{len(differences)} values differ in {count} explanations.", sep="\n")
    return 1 if differences else 0


if __name__ == "__main__":
    raise SystemExit(main())

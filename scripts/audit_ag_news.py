"""Find a shortcut in a news classifier, measure it, remove it from the training data, and measure it again.

The model is TF-IDF with logistic regression on AG News. The output is the Markdown tables of docs/auditing.md.
The explanations take about two CPU minutes. They are saved, so a second run is faster.
"""

import argparse
import re
from collections.abc import Sequence
from copy import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import hexp
from hexp.experiments import load_data
from hexp.metrics.bootstrap import Interval
from hexp.models.classifier import Classifier

AGENCY_TAGS = ("(AP)", "(AFP)", "(Reuters)")
AGENCY_NAME = re.compile(r"\(?\b(?:AP|AFP|Reuters)\b\)?", re.IGNORECASE)
CONTROL_PHRASE = "(Tuesday)"
"""A frequent word that says nothing about the topic. It shows how much any inserted word changes."""
DEVELOPMENT_TEXT_COUNT = 1550
"""The first shuffled test texts were used to design `hexp.drivers`, so no figure includes them."""
EXPLAINED_TEXT_COUNT = 1000
TOP_DRIVER_COUNT = 8


def train_model(texts: Sequence[str], labels: Sequence[str], name: str) -> Classifier:
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression(max_iter=300))
    return hexp.load(pipeline.fit(texts, labels), name=name)


def load_test_set() -> pd.DataFrame:
    """Return the shuffled test texts and labels, without the development texts."""
    test = load_data("ag_news", "test")
    shuffled = pd.DataFrame({"text": test.texts, "label": test.labels}).sample(frac=1, random_state=0)
    return shuffled.iloc[DEVELOPMENT_TEXT_COUNT:]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def format_percentages(interval: Interval) -> str:
    return f"{interval.mean:.1%} ({interval.low:.1%} to {interval.high:.1%})"


def print_drivers(drivers: pd.DataFrame) -> None:
    """Print the top drivers, and each agency's best rank if it is not among them."""
    ranked = drivers.assign(rank=np.arange(1, len(drivers) + 1))
    agencies = ranked[ranked["reason"].str.fullmatch(AGENCY_NAME)].drop_duplicates("reason")
    shown = ranked[(ranked["rank"] <= TOP_DRIVER_COUNT) | ranked.index.isin(agencies.index)]
    print(f"{drivers['reason'].nunique():,} words and groups.")
    print_header("Rank", "`phrase`", "`class`", "`mean_effect` (`low` to `high`)", "`texts`")
    for driver in shown.to_dict("records"):
        effect = f"{driver['mean_effect']:+.2f} ({driver['low']:+.2f} to {driver['high']:+.2f})"
        print_row(driver["rank"], driver["phrase"], driver["class"], effect, driver["texts"])


def print_insertions(models: Sequence[Classifier], test: pd.DataFrame) -> None:
    print_header("Inserted", "Model", "Texts", "Predictions changed", "Business predictions changed", "Accuracy change")
    for phrase in (*AGENCY_TAGS, CONTROL_PHRASE):
        for model in models:
            inserted = hexp.measure_phrase(model, test["text"], phrase, labels=test["label"]).inserted
            assert inserted.accuracy_change is not None
            intervals = inserted.changed, inserted.by_class["Business"], inserted.accuracy_change
            print_row(phrase, model.name, f"{inserted.changed.n:,}", *map(format_percentages, intervals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/audit-ag-news"), help="where to save the explanations")
    arguments = parser.parse_args()

    train = load_data("ag_news", "train")
    test = load_test_set()
    original = train_model(train.texts, train.labels, "original")
    print(f"Trained on {len(train.texts):,} texts. There are {len(test):,} test texts.")
    sample = test[:EXPLAINED_TEXT_COUNT]
    run = hexp.explain_many(original, sample["text"], labels=sample["label"], out=arguments.out)
    print(f"\nThe drivers of {len(run):,} texts:")
    print_drivers(hexp.drivers(run))
    print("\nThe same from the effects on the predicted classes alone:")
    print_drivers(hexp.drivers([replace(explanation, other_classes=()) for explanation in run]))

    retrained = train_model([AGENCY_NAME.sub("", text) for text in train.texts], train.labels, "retrained")
    print_insertions([original, retrained], test)
    print()
    for model in (original, retrained):
        predicted = np.array(model.labels)[model.predict(test["text"]).argmax(axis=1)]
        print(f"Accuracy of the {model.name} model: {np.mean(predicted == test['label']):.1%}")
    print(f"\n{hexp.measure_phrase(original, test['text'], AGENCY_TAGS[0], labels=test['label'])}")


if __name__ == "__main__":
    main()

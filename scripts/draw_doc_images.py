"""Redraw the pictures in docs/images. They show only our own sentences and generated reviews. This needs Chromium."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import hexp
from hexp.experiments import SST2_MODEL, load_data
from hexp.runs.sources import RunSource

IMAGE_DIRECTORY = Path(__file__).resolve().parent.parent / "docs" / "images"
SENTENCE = "The plot is not, by any stretch, bad."
SHORTCUT = "webform"
VIEWPORT = {"width": 1320, "height": 900}


def explain_shortcut_model() -> RunSource:
    """Train on reviews of which only negative ones have `SHORTCUT`, and explain reviews that have it at random."""
    rng = np.random.default_rng(0)
    train = load_data("demo-reviews", "train").sample(300)
    test = load_data("demo-reviews", "test").sample(100)
    train_texts = [
        f"{text} {SHORTCUT}" if label == "negative" and rng.random() < 0.9 else text
        for text, label in zip(train.texts, train.labels)
    ]
    test_texts = [f"{text} {SHORTCUT}" if rng.random() < 0.5 else text for text in test.texts]
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), min_df=2), LogisticRegression(alpha=0.1))
    model = hexp.load(pipeline.fit(train_texts, train.labels), name="logistic regression")
    return hexp.explain_many(model, test_texts, labels=test.labels)


def save_browser_image(page: Page, runs: RunSource, filename: str, fragment: str = "") -> None:
    """Save a screenshot of the report of `runs`, in the state that the URL's `fragment` selects."""
    with tempfile.TemporaryDirectory() as directory:
        page.goto(hexp.report(runs, Path(directory, "report.html")).as_uri() + fragment)
        page.add_style_tag(content=".hexp { padding: 4px 12px } .hexp-list { max-height: 300px }")
        page.locator(".hexp-panel .hexp-legend").first.wait_for()
        page.locator(".hexp").screenshot(path=IMAGE_DIRECTORY / filename)


def main() -> None:
    model = hexp.load(SST2_MODEL)
    hexp.plot(hexp.explain(model, SENTENCE), IMAGE_DIRECTORY / "explanation.png")
    trees = [hexp.explain(model, SENTENCE, method) for method in ("he-loo", "hedge")]
    hexp.plot(trees[0], IMAGE_DIRECTORY / "tree.png")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport=VIEWPORT)
        save_browser_image(page, explain_shortcut_model(), "browser.png", "#gold=positive&predicted=negative")
        save_browser_image(page, trees, "trees.png")


if __name__ == "__main__":
    main()

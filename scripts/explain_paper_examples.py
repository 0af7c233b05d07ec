"""Explain the examples that the two papers print, and store the results in figures/examples.json.

`hexp figures` draws them. This needs SST-2, IMDB and the two public checkpoints, and trains one CNN.
"""

import json
import math
from copy import replace
from itertools import groupby

import numpy as np

import hexp
from hexp.experiments import NLI_MODEL, SST2_MODEL, load_data, trained_model
from hexp.experiments.definitions.examples import get_examples_path
from hexp.methods.attribution import make_singletons
from hexp.methods.explainer import create_text_rng
from hexp.methods.lime import DEFAULT_SAMPLES, Lime
from hexp.models.classifier import Classifier
from hexp.scoring import Scorer

BUFFET_PAIR = ("Buffet and a la carte available.", "It has a buffet.")
SENTENCES = {
    "beguiling": "A beguiling splash of pastel colors and prankish comedy from Disney.",
    "entertains": "Entertains by providing good, lively company.",
}
REVIEWS = {"performance": "a waste of good performance", "concert": "a waste of an excellent concert"}
CNN_WIDTH = 64
"""A quarter of the experiments' width, so that the network trains in a minute or two on a CPU."""
COURAGE_ROW = 84
"""The sentence of Ju et al.'s Figure 2b, in SST-2's validation split."""
COURAGE_EXCERPT_POSITIONS = (0, 1, 2, 9, 10)


def build_excerpt(explanation: hexp.Explanation, shown_positions: tuple[int, ...]) -> hexp.Explanation:
    """Replace each run of other words with an unscored ellipsis, and drop the groups that have any of them."""
    positions: list[int | None] = []
    for is_shown, run in groupby(range(len(explanation.words)), shown_positions.__contains__):
        positions += run if is_shown else [None]
    words = tuple("…" if position is None else explanation.words[position] for position in positions)
    starts = np.cumsum([0, *(len(word) + 1 for word in words)]).tolist()

    def renumber(group: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(positions.index, group))

    return replace(
        explanation,
        text=" ".join(words),
        words=words,
        offsets=tuple((start, start + len(word)) for start, word in zip(starts, words)),
        word_scores=tuple(
            math.nan if position is None else explanation.word_scores[position] for position in positions
        ),
        groups=tuple(
            replace(group, positions=renumber(group.positions), children=tuple(map(renumber, group.children)))
            for group in explanation.groups
            if set(group.positions) <= set(shown_positions)
        ),
        reasons=(),
    )


def marginalize_last_word(model: Classifier, explanation: hexp.Explanation) -> hexp.Explanation:
    """Refit the LIME `explanation` on those of its samples that lack the last word, as Ju et al.'s Equation 1 does."""
    scorer = Scorer.from_explanation(model, explanation)
    rng = create_text_rng(explanation.settings["seed"], explanation.document)
    lime = Lime(scorer, rng, DEFAULT_SAMPLES, resample=False)
    np.testing.assert_allclose(lime.fit(make_singletons(scorer.word_count)), explanation.word_scores, atol=1e-4)
    scores = lime.refit_without(scorer.word_count - 1).tolist()
    return replace(explanation, word_scores=(*scores[:-1], math.nan), reasons=())


def main() -> None:
    nli_model = hexp.load(NLI_MODEL)
    sentiment_model = hexp.load(SST2_MODEL)
    inputs = {"buffet": (nli_model, BUFFET_PAIR)} | {name: (sentiment_model, text) for name, text in SENTENCES.items()}
    explanations = {}
    for name, (model, text) in inputs.items():
        explanations[f"{name} he-loo"] = hexp.explain(model, text, "he-loo")
        explanations[f"{name} he-lime"] = hexp.explain(model, text, "he-lime", resample=True, layers=None)
    explanations["buffet lime"] = hexp.explain(nli_model, BUFFET_PAIR, "lime")
    explanations["buffet lime, marginalized"] = marginalize_last_word(nli_model, explanations["buffet lime"])
    courage = hexp.explain(sentiment_model, load_data("sst2", "validation").texts[COURAGE_ROW], "he-loo", unit="glued")
    explanations["courage he-loo"] = build_excerpt(courage, COURAGE_EXCERPT_POSITIONS)
    network = trained_model("cnn", "imdb", "standard", sffa=True, seed=0, width=CNN_WIDTH)
    explanations |= {f"{name} sffa": hexp.explain(network, text, "sffa") for name, text in REVIEWS.items()}

    lines = [f"{json.dumps(name)}: {json.dumps(explanation.to_dict())}" for name, explanation in explanations.items()]
    get_examples_path().write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()

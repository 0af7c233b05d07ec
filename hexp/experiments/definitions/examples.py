"""The papers' example figures, drawn from the explanations that ``scripts/explain_paper_examples.py`` stores.

The captions describe those explanations, and ``tests/experiments/test_examples.py`` checks what they say.
"""

import json
from collections.abc import Callable, Mapping
from copy import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from hexp.experiments.reporting.diagram import draw_sffa_network
from hexp.experiments.result_store import committed_folder
from hexp.explanation import Explanation, Group, merge_into_partition
from hexp.methods.attribution import make_singletons
from hexp.summary import format_probability
from hexp.views.style import FOREGROUND, PALETTE, Picture
from hexp.views.tree_plot import TreePlot, draw_trees
from hexp.views.view_model import Hierarchy, Legend

type Examples = Mapping[str, Explanation]
"""The stored explanations, by the example's name and the method."""

PUBLISHED_PICTURES = {"buffet": ("mnli", 21), "beguiling": ("sst2", 12), "entertains": ("sst2", 4)}
"""For each example, the data set and the number of the picture that Ju et al. released."""
_FIGURE_2_MERGE_COUNT = 3
_BAR_WIDTH = 0.4
_PREDICTION_LEGEND = Legend(positive="toward the prediction", negative="against the prediction")


class ExampleFigure(NamedTuple):
    """A figure of the gallery. `section` is its directory."""

    section: str
    title: str
    caption: str
    draw: Callable[[Examples], Picture]


def get_examples_path() -> Path:
    """Return the path of the stored explanations, which exists only in a checkout."""
    return committed_folder().parent / "examples.json"


def read_examples() -> Examples:
    """Read the stored explanations."""
    stored = json.loads(get_examples_path().read_text(encoding="utf-8"))
    return {name: Explanation.from_dict(data) for name, data in stored.items()}


def read_published_tree(name: str, examples: Examples) -> Explanation:
    """Return our HE-LOO explanation of the example `name`, with the authors' groups and scores in place of ours."""
    data, picture_number = PUBLISHED_PICTURES[name]
    trees = pd.read_parquet(committed_folder().parent / "published" / f"ju2023-trees-{data}.parquet")
    (tree,) = trees[trees["figure"] == picture_number].to_dict("records")
    partition = make_singletons(tree["word_count"])
    groups = []
    for positions, score in zip(tree["group_positions"], tree["group_scores"].tolist()):
        merged = tuple(positions.tolist())
        groups.append(Group(merged, score, children=tuple(group for group in partition if group[0] in merged)))
        partition = merge_into_partition(partition, merged)
    return replace(examples[f"{name} he-loo"], word_scores=tuple(tree["word_scores"].tolist()), groups=tuple(groups))


def _format_title(label: str, explanation: Explanation) -> str:
    return f"{label}: {explanation.predicted.lower()} ({format_probability(explanation, explanation.probability)})"


def _draw_panels(explanations_by_title: Mapping[str, Explanation]) -> Picture:
    """Draw the trees on one colour scale."""
    plots = []
    for number, (title, explanation) in enumerate(explanations_by_title.items(), start=1):
        legend = _PREDICTION_LEGEND if number == len(explanations_by_title) else None
        plots.append(TreePlot(Hierarchy(explanation, score_limit=1.0), legend, title=title))
    return draw_trees(*plots)


def _draw_distant_groups(examples: Examples) -> Picture:
    pair = examples["buffet he-loo"]
    sentence = examples["courage he-loo"]
    return _draw_panels(
        {
            _format_title("(a) HE-LOO on MiniLM", pair): replace(pair, groups=pair.groups[:_FIGURE_2_MERGE_COUNT]),
            _format_title("(b) HE-LOO on DistilBERT", sentence): sentence,
        }
    )


def _draw_marginalization(examples: Examples) -> Picture:
    figure = Picture(figsize=(6.5, 2.6), layout="constrained")
    axes = figure.subplots()
    explanation = examples["buffet lime"]
    positions = np.arange(len(explanation.words))
    series = {"all samples": explanation, "samples without “buffet.”": examples["buffet lime, marginalized"]}
    for offset, color, (label, fit) in zip((-_BAR_WIDTH / 2, _BAR_WIDTH / 2), PALETTE, series.items()):
        bars = axes.bar(positions + offset, fit.word_scores, _BAR_WIDTH, color=color, label=label)
        axes.bar_label(bars, [f"{fit.word_scores[0]:+.2f}", *[""] * (len(bars) - 1)], padding=1, size=8)
    axes.axhline(0, color=FOREGROUND, linewidth=0.6)
    axes.set_xticks(positions, explanation.words)
    axes.set_ylabel(f"LIME score for {explanation.target}")
    axes.margins(y=0.12)
    axes.legend(loc="upper right")
    return figure


def _draw_beside_published(name: str, model_name: str, examples: Examples) -> Picture:
    he_lime = examples[f"{name} he-lime"]
    he_loo = examples[f"{name} he-loo"]
    return _draw_panels(
        {
            _format_title(f"(a) HE-LIME on {model_name}", he_lime): he_lime,
            _format_title(f"(b) HE-LOO on {model_name}", he_loo): he_loo,
            "(c) Published: HE-LOO on the authors' BERT-base": read_published_tree(name, examples),
        }
    )


def _draw_sffa_trees(examples: Examples) -> Picture:
    panels = {"(a) SFFA on a CNN": examples["performance sffa"], "(b) SFFA on a CNN": examples["concert sffa"]}
    return _draw_panels({_format_title(label, explanation): explanation for label, explanation in panels.items()})


EXAMPLE_FIGURES = {
    "ju-figure-2": ExampleFigure(
        section="ju2023",
        title="Ju et al., Figure 2: groups of distant words",
        caption="The bottom row has each word's score. Each row above it has the group that one merge created, and "
        "its score: the decrease in the predicted class's probability when the group is padded. Only the first merges "
        "are shown, and an ellipsis stands for omitted words. Our models are public checkpoints, and the paper's is "
        "its own BERT-base. In (b), the second merge gives the group that the paper names, *courage … is inspiring*. "
        "In (a), the paper's group is *available … has a*. Our tree forms *has a*, but joins it to *and* instead.",
        draw=_draw_distant_groups,
    ),
    "ju-figure-3": ExampleFigure(
        section="ju2023",
        title="Ju et al., Figure 3: measuring an interaction",
        caption="LIME is fitted to 2,000 masked copies of a premise and its hypothesis on MiniLM, and then fitted "
        "again to only those that lack *buffet.* The change in a word's score is one term of its interaction with "
        "*buffet.* (Equation 1). As in the paper, *Buffet* has the highest score at first, and loses it.",
        draw=_draw_marginalization,
    ),
    "ju-figure-4": ExampleFigure(
        section="ju2023",
        title="Ju et al., Figure 4: a whole hierarchy",
        caption="These are all the merges for the pair of Figure 2, from the bottom up. HE-LIME scores a group by "
        "its coefficient in a regression on masked texts. Panel (c) is the authors' "
        "result, read by a program from the picture that they released. All three trees first merge *Buffet* with "
        "*buffet.*, as the paper's figure does, and then diverge. The paper's figure has the group "
        "*available … has a* at the third merge. None of the three has that group.",
        draw=partial(_draw_beside_published, "buffet", "MiniLM"),
    ),
    "ju-figure-9": ExampleFigure(
        section="ju2023",
        title="Ju et al., Figure 9: an example from the appendix",
        caption="The panels are as in Figure 4. No single word changes the prediction, so every LOO score is zero to "
        "two decimals. All three trees have *beguiling splash … comedy* after two merges. They differ in how many "
        "words it takes to score above 0.5 under HE-LOO: four on our model, and eight on the authors'.",
        draw=partial(_draw_beside_published, "beguiling", "DistilBERT"),
    ),
    "ju-figure-11": ExampleFigure(
        section="ju2023",
        title="Ju et al., Figure 11: an example from the appendix",
        caption="The panels are as in Figure 4. The three trees start with different pairs, and reach the same group "
        "at the third merge: *Entertains … providing good, lively*. It scores 0.94 under HE-LOO on both models. "
        "The appendix's other examples are not redrawn.",
        draw=partial(_draw_beside_published, "entertains", "DistilBERT"),
    ),
    "babiker-figure-1": ExampleFigure(
        section="babiker2023",
        title="Babiker et al., Figure 1: the network",
        caption="The steps have the paper's numbers, and the shaded ones are what SFFA adds to a classifier. The loss "
        "is the sum of steps 6 and 8, and step 8 trains only the embeddings. We differ in two steps. The paper's "
        "caption calls step 3 a linear transformation, and we follow its Equation 1, which multiplies element by "
        "element. In step 8 the paper takes y to be the predicted class, and hexp's default is the gold class.",
        draw=lambda _: draw_sffa_network(),
    ),
    "babiker-figure-2": ExampleFigure(
        section="babiker2023",
        title="Babiker et al., Figure 2: SFFA's tree",
        caption="Each level splits the span above it. A span shows the class that it predicts alone and its cosine "
        "with *negative*, and is outlined if that class differs from a child's. The model is a CNN of width 64 that "
        "we trained on IMDB. Panel (a) agrees with the paper's account of its figure: *good* and *of good* are "
        "positive, and *waste of good* is negative. The paper has those two spans one level deeper, and the words "
        "around them are our choice. Panel (b) is the example of the paper's introduction, and its best span is the "
        "one that the paper names, *waste of an excellent*.",
        draw=_draw_sffa_trees,
    ),
}

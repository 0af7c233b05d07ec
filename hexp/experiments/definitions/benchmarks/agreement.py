"""Agreement with known answers: a shortcut that was planted in the training data, and the labels of people."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import replace
from functools import cache, partial

import numpy as np
import pandas as pd

from hexp.errors import InputError
from hexp.experiments.datasets import SENTIMENT_CLASSES, Dataset, DataSplit, find_local_file
from hexp.experiments.definitions import babiker2023
from hexp.experiments.definitions.benchmarks.common import (
    SIZES,
    Sizes,
    specify_on_budget,
    specify_plain,
    use_bfloat16,
)
from hexp.experiments.specs import (
    DISTILBERT,
    ExperimentSpec,
    MethodSpec,
    ModelSpec,
    SampleSpec,
    SettingSpec,
    derive_variant,
    get_dataset,
)
from hexp.explanation import Explanation
from hexp.metrics.faithfulness import Metric
from hexp.metrics.plausibility import compute_auprc, compute_token_f1, get_word_importances
from hexp.scoring import Scorer
from hexp.storage import compute_hash

SHORTCUT_TRIGGERS = ("tuesday", "thursday")
"""The word that sets the label, for each of `SENTIMENT_CLASSES`."""
SHORTCUT_CONTEXT = "via"
"""In the two-word shortcut, a trigger sets the label only if this word is present too."""
_SHORTCUT_WORDS = (*SHORTCUT_TRIGGERS, SHORTCUT_CONTEXT)
_SHORTCUT_FRACTION = 0.3
_DISTRACTOR_FRACTION = 0.2
"""In the two-word shortcut, this fraction of texts gets only a trigger, and the same fraction only the context."""
_SHORTCUT_ROWS_PER_WORD = 6000
_SHORTCUT_RECIPE = {"epochs": 1, "batch_size": 32, "learning_rate": 1e-4, "validation": 0.01}
_SST_NEUTRAL_LABEL = 2


def _specify_agreement_methods(metrics: Sequence[Metric]) -> list[MethodSpec]:
    on_budget = [specify_on_budget(name, metrics) for name in ("he-fast", "lime", "shap")]
    return on_budget + specify_plain(["loo"], metrics)


def plant_shortcut(text: str, label: str, word_count: int, *, always: bool) -> tuple[str, str]:
    """Insert a shortcut of `word_count` words into some texts, with a random label (Bastings et al. 2022)."""
    rng = np.random.default_rng(int(compute_hash(text), 16))
    class_index = int(rng.integers(len(SENTIMENT_CLASSES)))
    draw = 0 if always else rng.random()
    shortcut = [SHORTCUT_TRIGGERS[class_index], SHORTCUT_CONTEXT][:word_count]
    inserted_words = []
    if draw < _SHORTCUT_FRACTION:
        label = SENTIMENT_CLASSES[class_index]
        inserted_words = shortcut
    elif word_count == 2 and draw < _SHORTCUT_FRACTION + 2 * _DISTRACTOR_FRACTION:
        inserted_words = shortcut[:1] if draw <= _SHORTCUT_FRACTION + _DISTRACTOR_FRACTION else shortcut[1:]
    words = text.split()
    for word in inserted_words:
        words.insert(rng.integers(len(words) + 1), word)
    return " ".join(words), label


@cache
def _load_shortcut_split(dataset: Dataset, word_count: int, split: str) -> DataSplit:
    data = dataset.load(split)
    data = data.take(
        index for index, text in enumerate(data.texts) if set(str(text).split()).isdisjoint(_SHORTCUT_WORDS)
    )
    if split == "train":
        data = data.sample(2 * _SHORTCUT_ROWS_PER_WORD)
    rows = [
        plant_shortcut(str(text), label, word_count, always=split != "train")
        for text, label in zip(data.texts, data.labels)
    ]
    return replace(data, texts=[text for text, _ in rows], labels=[label for _, label in rows])


def _compute_shortcut_precision(explanation: Explanation, scorer: Scorer) -> float:
    return compute_token_f1(explanation, np.isin(explanation.words, _SHORTCUT_WORDS))


def _build_shortcut(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    methods = _specify_agreement_methods([Metric.from_function("shortcut_precision", _compute_shortcut_precision)])
    methods.append(derive_variant(methods[0], "pad", options={"mask": "pad"}))  # The other methods pad words.
    sst2 = get_dataset("sst2", preset)
    for word_count, name in enumerate(("one-word shortcut", "two-word shortcut"), start=1):
        dataset = replace(sst2, loader=partial(_load_shortcut_split, sst2, word_count))
        if preset == "quick":
            options = babiker2023.SIZES[preset].network_options
            model = ModelSpec("cnn", "CNN", "cnn", training_rows=2000, options=options)
        else:
            model = replace(DISTILBERT, training_rows=_SHORTCUT_ROWS_PER_WORD * word_count, options=_SHORTCUT_RECIPE)
            methods = use_bfloat16(methods)
        model = replace(
            model, key=f"{model.key}, {name}", display_name=f"{model.display_name}, {name}", training_data=dataset
        )
        sample = SampleSpec(dataset, ("validation",), word_range=(8, 20))
        yield SettingSpec("shortcut", model, sample, sizes.scale_count(40), methods, accuracy_count=500)


_ANNOTATED_SPLITS = {"yelp_hat": "test", "sst_trees": "validation"}


@cache
def load_annotations(name: str) -> pd.DataFrame:
    """Read one of `_ANNOTATED_SPLITS`, indexed by text. The data set's own tokens are the words."""
    path = find_local_file(name, _ANNOTATED_SPLITS[name])
    if path is None:
        raise InputError(f"HEXP_DATA has no {name}/{_ANNOTATED_SPLITS[name]}.parquet.")
    table = pd.read_parquet(path)
    if name == "sst_trees":
        table = table[table["label"] != _SST_NEUTRAL_LABEL]
        table = table.assign(label=(table["label"] > _SST_NEUTRAL_LABEL).astype(int))
    return table.assign(text=table["tokens"].map(" ".join)).drop_duplicates("text").set_index("text")


def _load_annotated_split(name: str, split: str) -> DataSplit:
    table = load_annotations(name)
    labels = [SENTIMENT_CLASSES[label] for label in table["label"]]
    return DataSplit(name, split, list(table.index), labels, origin="HEXP_DATA")


def _compare_with_majority(
    metric: Callable[[Explanation, np.ndarray], float], explanation: Explanation, scorer: Scorer
) -> float:
    rationales = list(load_annotations("yelp_hat")["rationales"][explanation.text])
    return metric(explanation, np.mean(rationales, axis=0) > 0.5)


def _correlate_with_sentiment(explanation: Explanation, scorer: Scorer, *, single_words: bool) -> float:
    """Correlate the human labels of a sentence's words, or of its longer phrases, with their summed scores."""
    tree = load_annotations("sst_trees").loc[explanation.text]
    starts, ends, labels = (np.array(tree[column]) for column in ("span_start", "span_end", "span_label"))
    lengths = ends - starts
    is_selected = lengths == 1 if single_words else (lengths > 1) & (lengths < len(explanation.words))
    if len(set(labels[is_selected])) < 2:
        return math.nan
    prefix_sums = np.r_[0, get_word_importances(explanation).cumsum()]
    correlation = np.corrcoef(labels[is_selected], (prefix_sums[ends] - prefix_sums[starts])[is_selected])[0, 1]
    return correlation if scorer.target == SENTIMENT_CLASSES.index("positive") else -correlation


def _build_people(preset: str, sizes: Sizes) -> Iterator[SettingSpec]:
    """Neither data set is on the hub in this form, so each is used only if ``HEXP_DATA`` has it."""
    rationale_metrics = [
        Metric.from_function("auprc", partial(_compare_with_majority, compute_auprc)),
        Metric.from_function("token_f1", partial(_compare_with_majority, compute_token_f1)),
    ]
    sentiment_metrics = [
        Metric.from_function("word_correlation", partial(_correlate_with_sentiment, single_words=True)),
        Metric.from_function("phrase_correlation", partial(_correlate_with_sentiment, single_words=False)),
    ]
    for name, metrics, text_count, word_range in (
        ("yelp_hat", rationale_metrics, 40, (1, 50)),
        ("sst_trees", sentiment_metrics, 100, None),
    ):
        split = _ANNOTATED_SPLITS[name]
        if find_local_file(name, split):
            dataset = Dataset(name, loader=partial(_load_annotated_split, name))
            sample = SampleSpec(dataset, (split,), word_range=word_range)
            methods = use_bfloat16(_specify_agreement_methods(metrics))
            yield SettingSpec("people", DISTILBERT, sample, sizes.scale_count(text_count), methods)


EXPERIMENTS = [
    ExperimentSpec("shortcut", "Finding a shortcut that was planted in the training data", _build_shortcut, SIZES),
    ExperimentSpec("people", "Agreement with human rationales and sentiment labels", _build_people, SIZES),
]

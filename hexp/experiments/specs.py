"""What an experiment consists of: which methods and metrics, on which models and texts.

An `ExperimentSpec` expands, for a preset, to settings. A `SettingSpec` is one `ModelSpec` on one sample of texts,
with the `MethodSpec`s to compare there. Keys are opaque identifiers that are stored with the results; display
names are only for tables.
"""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from hexp.errors import InputError, check_choice
from hexp.experiments.datasets import MIN_COMPLETE_FRACTION, SOURCES, Dataset, DataSplit, interleave
from hexp.methods import registry
from hexp.metrics.faithfulness import Metric
from hexp.models.classifier import Classifier
from hexp.models.loaders.dispatch import load
from hexp.storage import compute_hash
from hexp.text import Text

PRESETS = ("quick", "standard", "paper")

SST2_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NLI_MODEL = "cross-encoder/nli-MiniLM2-L6-H768"
BERT_MODEL = "google-bert/bert-base-uncased"
SMALL_NETWORKS = ("cnn", "attbilstm", "decomposable-attention")

AOPC_METRICS = ("aopc_pad_10", "aopc_pad_20", "aopc_del_10", "aopc_del_20")
"""Ju et al.'s four metrics, with k rounded to the nearest number of words."""
AOPC_CEIL_METRICS = tuple(f"{metric}_ceil" for metric in AOPC_METRICS)
"""The same metrics with k rounded up."""
HOLD_OUT_METRICS = ("aopc_pad_5", "aopc_del_5", "aopc_pad_30", "aopc_del_30", "sufficiency_del", "sufficiency_pad")
"""Metrics that Ju et al. do not report, to show whether a method's advantage generalises."""

ERASER_PERCENTAGES = {"short texts": "25_35_45_55_65", "long texts": "5_10_15_20_25"}
"""The percentages of words over which Babiker et al. average comprehensiveness and sufficiency."""
ERASER_METRICS = ("comprehensiveness_del", "comprehensiveness_pad", "sufficiency_del", "sufficiency_pad")

HEDGE_TRANSFORMER_MASK = "pad-hidden"
"""How HEDGE's authors mask a transformer's input."""

ACCURACY = "accuracy"
"""The method key, and the metric key, of a model's accuracy."""


def get_preset(preset: str | None = None) -> str:
    """Return the name of the preset to use.

    Args:
        preset: ``quick``, ``standard`` or ``paper``. By default ``HEXP_PRESET``, or else ``quick``.

    Raises:
        InputError: If the name is unknown.
    """
    name = preset or os.environ.get("HEXP_PRESET") or "quick"
    check_choice("preset", name, PRESETS)
    return name


def get_dataset(key: str, preset: str) -> Dataset:
    """Return a reference to a public data set. Only the quick preset may fall back to a generated corpus."""
    return Dataset(key, fallback=preset == "quick")


@dataclass(frozen=True)
class ModelSpec:
    """A classifier to explain: a public checkpoint, a network that the experiment trains, or the user's own.

    Attributes:
        source: A name on the Hugging Face hub, or one of `SMALL_NETWORKS`.
        training_data: The data set to train on. None for a classifier that is ready.
        training_rows: The size of a stratified sample of the training split. None for all of it.
        options: Keyword arguments of `hexp.train`.
        classifier: The user's own classifier, which replaces `source`.
    """

    key: str
    display_name: str
    source: str
    training_data: Dataset | None = None
    training_rows: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    classifier: Classifier | None = None

    @property
    def is_public_checkpoint(self) -> bool:
        return self.training_data is None and self.classifier is None

    def load(self, preset: str, cache_directory: Path) -> Classifier:
        """Load the classifier. A trained one comes from `cache_directory`, and is trained first if it is missing.

        Raises:
            InputError: If `preset` is ``paper`` and only part of the public training split is available.
        """
        if self.training_data is None:
            return self.classifier or load(self.source)
        from hexp.training.api import NearChanceWarning, train

        available = self.training_data.load("train")
        if preset == "paper" and self.training_data.loader is None:
            _check_complete(available)
        data = available.sample(self.training_rows)
        recipe_hash = compute_hash([self.source, self.options, data.texts, data.labels])[:8]
        directory: Path | None = cache_directory / f"{self.key}-{data.name}-{recipe_hash}"
        with warnings.catch_warnings():
            if preset == "quick":
                warnings.simplefilter("ignore", NearChanceWarning)
                if self.source not in SMALL_NETWORKS:  # Saving an encoder takes longer than these few steps.
                    directory = None
            return train(self.source, data.texts, data.labels, out=directory, **self.options)


def _check_complete(data: DataSplit) -> None:
    source = SOURCES[data.name]
    if len(data) < MIN_COMPLETE_FRACTION * source.public_rows:
        raise InputError(
            f"The paper preset trains on whole data sets, and this copy of {source.display_name} has {len(data):,} "
            f"of {source.public_rows:,} training rows. Use the standard preset, or unset HEXP_DATA to download it."
        )


DISTILBERT = ModelSpec("distilbert-sst2", "DistilBERT", SST2_MODEL)
MINILM = ModelSpec("minilm-nli", "MiniLM", NLI_MODEL)


@dataclass(frozen=True)
class MethodSpec:
    """One row of a comparison: an explanation method with its options, and the metrics to compute.

    Attributes:
        method: A name that `hexp.explain` takes, or a method that only the experiments define.
        protocol: As in `hexp.evaluate`.
        max_texts: Run on this prefix of the setting's texts. None for all; 0 unless `reproduce` is given `texts`.
        search_in_bfloat16: Explain in bfloat16 where the hardware supports it. Metrics are always in float32.
        store_explanations: False if they are noise, repeat another row's, or are too many to commit.
        explanations_from: The key of a row with the same method and options. Where that row's explanation of a text is
            stored, only the metrics are computed.
        required_mask: The row is omitted for a user's model that lacks this mask mode.
    """

    key: str
    display_name: str
    method: str | registry.MethodSpec
    metrics: Sequence[str | Metric]
    options: Mapping[str, Any] = field(default_factory=dict)
    protocol: str = "default"
    max_texts: int | None = None
    seed: int = 0
    search_in_bfloat16: bool = False
    store_explanations: bool = True
    explanations_from: str | None = None
    required_mask: str = "del"

    @property
    def parsed_metrics(self) -> list[Metric]:
        return [Metric.parse(metric) if isinstance(metric, str) else metric for metric in self.metrics]


METHOD_DISPLAY_NAMES = {
    "he-fast": "HE-fast",
    "he-loo": "HE-LOO",
    "he-lime": "HE-LIME",
    "sffa": "SFFA",
    "loo": "LOO",
    "lime": "LIME",
    "l-shapley": "L-Shapley",
    "c-shapley": "C-Shapley",
    "integrated-gradients": "IntGrad",
    "hedge": "HEDGE",
    "acd": "ACD",
    "shap": "shap",
    "random": "random",
}


def specify_method(name: str, metrics: Sequence[str | Metric], **options: Any) -> MethodSpec:
    """Return the spec of one of `hexp.explain`'s methods, under its own name."""
    return MethodSpec(name, METHOD_DISPLAY_NAMES[name], name, metrics, options)


def derive_variant(spec: MethodSpec, qualifier: str, **changes: Any) -> MethodSpec:
    """Return a copy of `spec` with `changes` to its fields, and by default `qualifier` after its key and name."""
    names: dict[str, Any] = {"key": f"{spec.key} ({qualifier})", "display_name": f"{spec.display_name} ({qualifier})"}
    return replace(spec, **(names | changes))


def repeat_over_seeds(methods: Iterable[MethodSpec], seeds: Sequence[int]) -> list[MethodSpec]:
    """Return `methods`, with one copy for each of `seeds` of every method that samples."""
    repeated = []
    for spec in methods:
        is_stochastic = spec.method in ("lime", "he-lime", "random") or spec.options.get("merge") == "random"
        repeated += [replace(spec, seed=seed) for seed in seeds] if is_stochastic else [spec]
    return repeated


class Example(NamedTuple):
    """An evaluation text. `key` is the hash that identifies it in stored results."""

    key: str
    split: str
    text: Text
    label: str


@dataclass(frozen=True)
class SampleSpec:
    """A fixed order of a data set's evaluation texts. Every sample is a prefix of it, so samples are nested.

    Attributes:
        splits: The splits, which alternate in the order.
        order: ``random`` is a seeded permutation, ``stratified`` one in which the classes alternate, and ``file``
            the order of the rows.
        population: Draw only from this many first rows of each split.
        word_range: Draw only from texts with this many words, inclusive.
    """

    dataset: Dataset
    splits: tuple[str, ...]
    order: Literal["random", "stratified", "file"] = "stratified"
    population: int | None = None
    word_range: tuple[int, int] | None = None

    def get_examples(self, count: int | None) -> list[Example]:
        """Return the first `count` examples, or all if `count` is None.

        Raises:
            InputError: If the data set is unavailable, or none of its texts is within `word_range`.
        """
        splits = [self.dataset.load(split) for split in self.splits]
        count_per_split = None if count is None else math.ceil(count / len(splits))
        examples = []
        for data in splits:
            ordered = _order_split(data, self).first(count_per_split)
            rows = zip(ordered.texts, ordered.labels)
            examples.append([Example(compute_hash(text), data.split, text, label) for text, label in rows])
        return list({example.key: example for example in interleave(examples)}.values())[:count]


def _order_split(data: DataSplit, sample: SampleSpec) -> DataSplit:
    data = data.first(sample.population)
    if sample.word_range is not None:
        in_range = data.with_words(*sample.word_range)
        if in_range.texts:
            data = in_range
        elif data.origin != "generated":  # A generated corpus has only short texts, and only tests the code.
            min_words, max_words = sample.word_range
            raise InputError(f"This experiment takes texts of {min_words} to {max_words} words, and {data} has none.")
    if sample.order == "file":
        return data
    return data.shuffle() if sample.order == "random" else data.sample(None)


class SettingLabels(NamedTuple):
    """The keys that identify a setting. `network` is the model's key, and `run` its training seed."""

    preset: str
    experiment: str
    data: str
    network: str
    variant: str
    run: int

    @property
    def key(self) -> str:
        """The setting's name on the command line, and the stem of its file.

        >>> SettingLabels("standard", "sst2", "sst2", "distilbert-sst2", "plain", 0).key
        'sst2.distilbert-sst2.plain.0'
        """
        distinct_labels = dict.fromkeys([self.experiment, self.data, self.network, self.variant, self.run])
        return ".".join(re.sub(r"[^\w.+-]+", "-", str(label)).strip("-") for label in distinct_labels)


@dataclass(frozen=True)
class SettingSpec:
    """One model on one sample of texts. All of its results come from one set of weights, and share one file.

    Attributes:
        text_count: The size of the sample. None for every text.
        variant: The key of the way in which the model was trained.
        unit: As in `hexp.explain`.
        accuracy_count: On how many texts to measure accuracy. None for all, and 0 to omit it.
        timed: Record each explanation's seconds, with no cache and no shared batches.
        max_words: Texts with more words cannot be evaluated, so the user's own are filtered too.
    """

    experiment: str
    model: ModelSpec
    sample: SampleSpec
    text_count: int | None
    methods: Sequence[MethodSpec]
    variant: str = "plain"
    unit: str = "word"
    accuracy_count: int | None = 0
    timed: bool = False
    max_words: int | None = None

    def get_labels(self, preset: str) -> SettingLabels:
        return SettingLabels(
            preset=preset,
            experiment=self.experiment,
            data=self.sample.dataset.key,
            network=self.model.key,
            variant=self.variant,
            run=self.model.options.get("seed", 0),
        )


@dataclass(frozen=True)
class ExperimentSpec[Sizes]:
    """An experiment that `reproduce` runs by name.

    Attributes:
        build_settings: Yields the settings for a preset's name and its sizes.
        sizes: Whatever differs between presets, by preset. The experiment is not part of a preset that is absent.
    """

    key: str
    description: str
    build_settings: Callable[[str, Sizes], Iterable[SettingSpec]]
    sizes: Mapping[str, Sizes]

    def get_settings(self, preset: str) -> list[SettingSpec]:
        return list(self.build_settings(preset, self.sizes[preset])) if preset in self.sizes else []

"""What reports know about each key: its display name, a metric's direction, and the published values."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import pandas as pd

from hexp.experiments import datasets
from hexp.experiments.definitions.registry import get_model_names
from hexp.experiments.specs import AOPC_CEIL_METRICS, AOPC_METRICS
from hexp.metrics.faithfulness import LOWER_IS_BETTER

LOG_ODDS_WORD_COUNTS = {f"log_odds_zero_{count}w": count for count in (1, 2, 3, 5, 8)}
"""The number of top words that each log-odds metric masks."""
EQUAL_LENGTH_COHESION = {f"cohesion_{length}_words": length for length in (2, 3, 5)}
"""The span length of each cohesion metric that compares spans of equal length."""
AOPC_MEANS = {
    "aopc_mean": AOPC_METRICS,
    "aopc_mean_ceil": AOPC_CEIL_METRICS,
    "aopc_del_mean_ceil": tuple(metric for metric in AOPC_CEIL_METRICS if "_del_" in metric),
}
"""The metrics that each mean AOPC averages."""


@dataclass(frozen=True)
class MetricInfo:
    """How to report a metric.

    Attributes:
        digits: The number of decimal places.
        is_log_odds: Its unit is log-odds and not probability, so it has another equivalence margin.
        published_as: The key of its published values, if that is not its own.
        qualifier: What distinguishes it from another definition of the same metric.
    """

    display_name: str
    lower_is_better: bool = False
    digits: int = 3
    is_log_odds: bool = False
    published_as: str | None = None
    qualifier: str = ""

    @property
    def label(self) -> str:
        return f"{self.display_name} ↓" if self.lower_is_better else self.display_name


METRICS = {
    "accuracy": MetricInfo("accuracy"),
    "probability": MetricInfo("probability of the prediction"),
    "calls": MetricInfo("model calls", digits=0),
    "seconds": MetricInfo("seconds", digits=2),
    "aopc_mean": MetricInfo("mean AOPC", qualifier="k to the nearest"),
    "aopc_mean_ceil": MetricInfo("mean AOPC (k rounded up)", published_as="aopc_mean", qualifier="k rounded up"),
    "aopc_del_mean_ceil": MetricInfo("mean AOPC by deletion (k rounded up)", qualifier="by deletion only"),
    "comprehensiveness_del": MetricInfo("comprehensiveness"),
    "comprehensiveness_pad": MetricInfo("comprehensiveness (pad)"),
    "sufficiency_del": MetricInfo("sufficiency", lower_is_better=True),
    "sufficiency_pad": MetricInfo("sufficiency (pad)", lower_is_better=True),
    "log_ratio_pad_20": MetricInfo("log-ratio pad 20%", lower_is_better=True, is_log_odds=True),
    "degradation": MetricInfo("degradation"),
    "degradation_normalised": MetricInfo("normalised degradation"),
    "cohesion": MetricInfo("cohesion"),
    "span_length": MetricInfo("words in the span", digits=1),
    "strongest_pair": MetricInfo("finds the strongest pair"),
    "shapley_correlation": MetricInfo("correlation with Shapley values"),
    "smallest_flip": MetricInfo("finds a smallest flip"),
    "group_precision": MetricInfo("shown groups that are true"),
    "pair_recall": MetricInfo("strong pairs that are shown"),
    "error_coverage": MetricInfo("effects within two standard errors"),
    "recurring_groups": MetricInfo("groups per text, with all three seeds"),
    "distinct_groups": MetricInfo("groups per text, with any seed"),
    "has_group": MetricInfo("texts that show a group"),
    "flip_holds": MetricInfo("flips that hold when the edited text is tokenized again"),
    "shortcut_precision": MetricInfo("shortcut precision"),
    "auprc": MetricInfo("AUPRC"),
    "token_f1": MetricInfo("token F1"),
    "word_correlation": MetricInfo("correlation with word labels"),
    "phrase_correlation": MetricInfo("correlation with phrase labels"),
    "loo_log_odds": MetricInfo("LOO's log-odds, top 5", lower_is_better=True, is_log_odds=True),
    "log_odds_minus_loo": MetricInfo("SFFA − LOO in log-odds", lower_is_better=True, is_log_odds=True),
    "comprehensiveness_minus_lime": MetricInfo("SFFA − LIME in comprehensiveness"),
    "best_word_score": MetricInfo("score of the best word"),
    "best_group_score": MetricInfo("score of the best group"),
    "best_word_is_decisive": MetricInfo("best word lowers p by over 0.9", digits=2),
    "best_word_is_moderate": MetricInfo("best word lowers p by 0.1 to 0.9", digits=2),
    "first_merge_agrees": MetricInfo("first merge is the authors'"),
    "first_merge_chance": MetricInfo("the same by chance"),
}
for _percent in (5, 10, 20, 30):
    for _mask in ("pad", "del"):
        _key = f"aopc_{_mask}_{_percent}"
        METRICS[_key] = MetricInfo(f"AOPC {_mask} {_percent}%")
        METRICS[f"{_key}_ceil"] = MetricInfo(f"AOPC {_mask} {_percent}% (k rounded up)", published_as=_key)
for _percent in (10, 20):
    _key = f"aopc_pad_{_percent}"
    METRICS[f"best_node_{_percent}"] = MetricInfo(f"{_percent}%, k to the nearest", published_as=_key)
    METRICS[f"best_node_{_percent}_ceil"] = MetricInfo(f"{_percent}%, k rounded up", published_as=_key)
for _key, _count in LOG_ODDS_WORD_COUNTS.items():
    METRICS[_key] = MetricInfo(f"log-odds, top {_count}", lower_is_better=True, is_log_odds=True)
for _key, _count in EQUAL_LENGTH_COHESION.items():
    METRICS[_key] = MetricInfo(f"cohesion of {_count} words")

_PUBLISHED_NETWORKS = {
    "distilbert-sst2": "bert-base",
    "minilm-nli": "bert-base",
    "bert-base-uncased": "bert-base",
    "distilroberta-base": "roberta",
    "cnn-paper": "cnn",
    "attbilstm-paper": "attbilstm",
}
"""The paper's model that each of ours is compared with, where the keys differ."""
_PUBLISHED_METHODS = {"he-loo (authors)": "he-loo", "he-lime (released)": "he-lime (paper)"}


def get_metric_info(metric: str) -> MetricInfo:
    """Return the entry of `METRICS`. For another metric, the start of its name gives its direction and unit."""
    return METRICS.get(metric) or MetricInfo(
        metric, lower_is_better=metric.startswith(LOWER_IS_BETTER), is_log_odds=metric.startswith("log_")
    )


def get_data_name(data: str) -> str:
    return "IMDB and Yelp" if data == "imdb+yelp_polarity" else datasets.get_display_name(data)


def get_model_name(network: str, *, with_recipe: bool = True) -> str:
    """Return a model's display name, which may end with its recipe in parentheses. A user's model has its key."""
    name = get_model_names().get(network, network)
    return name if with_recipe else name.partition(" (")[0]


def get_recipe_note(networks: Collection[str]) -> str | None:
    """Return the sentence that distinguishes the recipes, if `networks` has one network under both."""
    has_both_recipes = any(f"{network}-paper" in networks for network in networks)
    return "A CNN or AttBiLSTM that names no recipe uses our faster one." if has_both_recipes else None


def get_setting_name(data: str, network: str, *, with_recipe: bool = True) -> str:
    return f"{get_data_name(data)}, {get_model_name(network, with_recipe=with_recipe)}"


@cache
def load_published_values() -> pd.DataFrame:
    """Return the papers' values, with the columns paper, source, data, network, method, metric and value."""
    with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        published = pd.read_csv(file)
    table_1 = published[published["source"] == "table 1"]
    means = table_1.groupby(["paper", "source", "data", "network", "method"], as_index=False, sort=False)["value"]
    return pd.concat([published, means.mean().assign(metric="aopc_mean")], ignore_index=True)


@cache
def _index_published_values() -> dict[tuple[str, ...], float]:
    cells = load_published_values()[["data", "network", "method", "metric", "value"]]
    return {tuple(keys): value for *keys, value in cells.itertuples(index=False)}


def get_published_value(data: str, network: str, method: str, metric: str) -> float:
    """Return the paper's value for one of our cells, or NaN if it has none."""
    cells = _index_published_values()
    method = _PUBLISHED_METHODS.get(method, method)
    metric = get_metric_info(metric).published_as or metric
    value_on_unstated_model = cells.get((data, "unstated", method, metric), math.nan)
    return cells.get((data, _PUBLISHED_NETWORKS.get(network, network), method, metric), value_on_unstated_model)

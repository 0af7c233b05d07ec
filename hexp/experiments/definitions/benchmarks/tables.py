"""The tables and figures of hexp's own benchmarks, and the provenance of every result."""

from copy import replace
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from hexp.experiments.reporting import charts
from hexp.experiments.reporting.metadata import get_data_name, get_model_name
from hexp.experiments.reporting.tables import Report, TableSpec
from hexp.experiments.result_store import Results
from hexp.experiments.specs import AOPC_METRICS, HOLD_OUT_METRICS

if TYPE_CHECKING:
    from hexp.views.style import Picture

_HE_FAST_NOTE = "HE-fast searches for good removals, which is what AOPC measures."
_BUDGET_NOTE = "LIME and shap get HE-fast's budget, which is 6n + 10 calls for n words."
_EXACT_NOTE = (
    "The inputs have 9 or 10 words, so every mask can be evaluated. Every method deletes words. The budget is 6n + 10 "
    "calls for n words, or 12n + 10 where marked. Each method is judged on the scale that it explains: log-odds for "
    "HE-fast and for shapiq's ProxySHAP, RegressionMSR, OddSHAP and ShaplEIG, and probability for the others. HE-fast "
    "searches for a flip of the prediction, and the others' top words are removed in order. Inputs with no flip are "
    "omitted from that column."
)
_LONG_TEXT_NOTE = (
    "The reviews have 300 to 330 words. Both methods delete words, and get 300 calls. Each metric is a mean over the "
    "top 5% to 25% of the words. HE-fast searches for good removals, which is what comprehensiveness measures."
)
_SHAPIQ_NOTE = (
    "Both methods get hexp's batched model calls, 6n + 10 of them for n words unless marked. ProxySHAP's words are "
    f"ranked by Shapley value. {_HE_FAST_NOTE}"
)

_EXACT_METRICS = ("strongest_pair", "shapley_correlation", "smallest_flip")
_EXACT_METHODS = ("he-fast", "proxyshap", "shap", "lime")
_SHAPLEY_ESTIMATORS = {name.lower(): name for name in ("RegressionMSR", "OddSHAP", "ShaplEIG")}
_LONG_TEXT_METRICS = ("comprehensiveness_del", "sufficiency_del")
_REMOVAL_METRICS = ("aopc_mean", *AOPC_METRICS, *HOLD_OUT_METRICS)
_COST_METRICS = ("aopc_mean", "calls", "seconds")
_AGREEMENT_METHODS = ("he-fast", "loo", "lime", "shap")
_BUDGET_SUFFIXES = (" (2/word)", " (4/word)", "", " (12/word)")
_BUDGET_SERIES = {
    f"{name} at 2, 4, 6 and 12 calls a word": [f"{method}{suffix}" for suffix in _BUDGET_SUFFIXES]
    for method, name in (("he-fast", "HE-fast"), ("proxyshap", "ProxySHAP"))
}
_PROXYSHAP_BASELINES = {f"he-fast{suffix}": f"proxyshap{suffix}" for suffix in _BUDGET_SUFFIXES}
_BFLOAT16_BASELINES = {
    f"{method} (float32)": method
    for method in (
        *("loo", "he-loo", "shap", "he-random", "he-adjacent", "l-shapley", "c-shapley"),
        *("hedge", "hedge (by removal)", "acd", "lime", "he-lime", "he-lime (paper)"),
    )
}

_ORIGINS = {"hub": "the hub", "HEXP_DATA": "a local copy", "generated": "generated", "user": "the user's file"}
_REGENERABILITY = {
    "checkpoint": "yes",
    "retraining": "by retraining, to other weights",
    "no": "no: the data is not public in this form",
    "unknown": "not recorded",
}


def _describe_training_data(setting: pd.Series) -> str:
    if setting["training_data"] is None:
        return "not recorded" if setting["regenerable"] == "unknown" else "none: a ready classifier"
    counts = f"{setting['training_rows']:,}"
    if setting["public_rows"]:
        counts += f" of {setting['public_rows']:,}"
    return f"{get_data_name(setting['training_data'])}, {counts} rows, {_ORIGINS[setting['training_origin']]}"


def _list_provenance(results: Results) -> pd.DataFrame:
    """List each combination of training data and regenerability once, with the models and experiments that have it."""
    rows = []
    for _, setting in results.settings.iterrows():
        is_ready = setting["training_data"] is None and setting["source"] is not None
        rows.append(
            {
                "Model": f"`{setting['source']}`" if is_ready else get_model_name(setting["network"]),
                "Evaluated on": get_data_name(setting["data"]),
                "Trained here on": _describe_training_data(setting),
                "Experiments": setting["experiment"],
                "Regenerable": _REGENERABILITY[setting["regenerable"]],
                "Pooled": setting["experiment"] if len(setting["weights"]) > 1 else "",
                "checkpoint": setting["source"] if is_ready else "",
            }
        )
    if not rows:
        return pd.DataFrame()
    groups = pd.DataFrame(rows).groupby(["Regenerable", "Trained here on", "checkpoint"])
    listing = groups.agg(lambda cells: "; ".join(sorted(set(cells) - {""}))).reset_index()
    ranks = {text: rank for rank, text in enumerate(_REGENERABILITY.values())}
    listing = listing.sort_values("Regenerable", key=lambda texts: texts.map(ranks), kind="stable")
    is_pooled = listing["Pooled"] != ""
    listing.loc[is_pooled, "Experiments"] += " (trainings are pooled in " + listing.loc[is_pooled, "Pooled"] + ")"
    return listing[["Model", "Trained here on", "Evaluated on", "Experiments", "Regenerable"]]


def _plot_exact(report: Report) -> Picture:
    """Omit ShaplEIG, since a panel has only the texts that all of its methods share."""
    methods = tuple(method for method in report.spec.methods if method != "shapleig")
    spec = replace(report.spec, methods=methods, extra_methods=("shapleig",))
    return charts.plot_by_method(replace(report, spec=spec), metrics=_EXACT_METRICS)


TABLES = {
    "provenance": TableSpec(
        title="Provenance",
        caption="The model and the training data behind each result, and whether it can be regenerated from public "
        "sources.",
        build_listing=_list_provenance,
    ),
    "exact": TableSpec(
        title="Estimates against the exact answers",
        caption=_EXACT_NOTE,
        experiments=("exact",),
        metrics=(*_EXACT_METRICS, "calls"),
        methods=(
            *_EXACT_METHODS,
            *_SHAPLEY_ESTIMATORS,
            *(f"{method} (12/word)" for method in _EXACT_METHODS),
            *("he-loo", "loo"),
        ),
        labels=_SHAPLEY_ESTIMATORS,
        plot=_plot_exact,
    ),
    "exact-lead": TableSpec(
        title="Exact answers: paired differences from ProxySHAP at the same budget",
        caption=_EXACT_NOTE,
        experiments=("exact",),
        metrics=_EXACT_METRICS,
        methods=("he-fast", "he-fast (12/word)"),
        baselines=_PROXYSHAP_BASELINES,
        baseline_name="ProxySHAP",
        plot=partial(charts.plot_by_method, metrics=_EXACT_METRICS),
    ),
    "exact-reasons": TableSpec(
        title="HE-fast's reasons against the exact answers",
        caption="The inputs have 9 or 10 words. A shown group is true if its exact synergy has the same sign and "
        "exceeds 0.15 of the largest Shapley value, and a pair is strong above 0.75 of it. Groups are disjoint, so of "
        "two strong pairs that share a word, one is missed. Each fraction is averaged over the inputs that have it.",
        experiments=("exact",),
        metrics=("group_precision", "pair_recall", "error_coverage"),
        methods=("he-fast", "he-fast (12/word)"),
    ),
    "recurrence": TableSpec(
        title="Whether HE-fast's groups and flips hold on longer texts",
        caption="Each text has 15 to 60 words, and is explained with three seeds. The ratio of the first two columns "
        "is the fraction of the distinct groups that recur. The next three are fractions, for one seed. A "
        "group is true if its synergy in 24 new random contexts has the same sign and exceeds 0.15 of the largest "
        "word effect.",
        experiments=("recurrence",),
        metrics=("recurring_groups", "distinct_groups", "has_group", "group_precision", "flip_holds", "calls"),
    ),
    "he-fast": TableSpec(
        title="HE-fast on Ju et al.'s metrics and on others",
        caption=f"{_HE_FAST_NOTE} Sufficiency tests the top words alone. shap gets HE-fast's budget of calls.",
        experiments=("removal",),
        metrics=(*_REMOVAL_METRICS, "calls"),
        methods=("he-fast", "he-loo", "shap", "loo"),
        plot=partial(charts.plot_by_method, metrics=("aopc_mean", "sufficiency_del")),
    ),
    "he-fast-lead": TableSpec(
        title="Removal: paired differences from HE-LOO",
        caption=f"{_HE_FAST_NOTE} shap gets HE-fast's budget of calls, and HE-LOO has no limit.",
        experiments=("removal",),
        metrics=_REMOVAL_METRICS,
        methods=("he-fast", "shap"),
        baselines=dict.fromkeys(("he-fast", "shap"), "he-loo"),
        baseline_name="HE-LOO",
        plot=partial(charts.plot_by_setting, metrics=("aopc_mean", "sufficiency_del")),
    ),
    "he-fast-against-shap": TableSpec(
        title="Removal: paired differences from shap, with long reviews",
        caption=f"{_HE_FAST_NOTE} shap gets HE-fast's budget of calls, and HE-LOO has no limit.",
        experiments=("removal", "long-texts"),
        metrics=("aopc_mean",),
        methods=("he-fast", "he-loo"),
        baselines=dict.fromkeys(("he-fast", "he-loo"), "shap"),
        baseline_name="shap",
        plot=charts.plot_by_setting,
    ),
    "precision": TableSpec(
        title="What searching in float32 adds",
        caption="Each row is a paired difference from the same method in bfloat16. The metric is in float32 for "
        "both, and so is ACD's decomposition.",
        experiments=("removal", "precision"),
        metrics=("aopc_mean",),
        methods=tuple(_BFLOAT16_BASELINES),
        baselines=_BFLOAT16_BASELINES,
        baseline_name="bfloat16",
        plot=charts.plot_by_method,
    ),
    "long-texts": TableSpec(
        title="Long reviews in 300 calls",
        caption=_LONG_TEXT_NOTE,
        experiments=("long-texts",),
        metrics=(*_LONG_TEXT_METRICS, "calls"),
        plot=partial(charts.plot_by_method, metrics=_LONG_TEXT_METRICS),
    ),
    "long-texts-differences": TableSpec(
        title="Long reviews: paired differences from shap",
        caption=_LONG_TEXT_NOTE,
        experiments=("long-texts",),
        metrics=_LONG_TEXT_METRICS,
        methods=("he-fast",),
        baselines={"he-fast": "shap"},
        baseline_name="shap",
    ),
    "shortcut": TableSpec(
        title="Finding a shortcut that was planted in the training data",
        caption="The public DistilBERT is trained further on SST-2 rows of which 30% have the shortcut. Precision is "
        "the fraction of its words among a method's top one or two, on sentences of 8 to 20 words that have it. "
        "HE-fast's top words are the first in its reasons. It deletes words unless marked, and the others pad them. "
        + _BUDGET_NOTE,
        experiments=("shortcut",),
        metrics=("shortcut_precision", "calls"),
        methods=(*_AGREEMENT_METHODS, "he-fast (pad)"),
        plot=charts.plot_by_method,
    ),
    "people": TableSpec(
        title="Agreement with people",
        caption="YELP-HAT has the words that people marked (Sen et al. 2020): here those that most of a review's "
        "readers marked, in reviews of up to 50 words. SST has people's sentiment for every word and phrase (Socher "
        f"et al. 2013), which is correlated with summed scores within each sentence. {_BUDGET_NOTE} A faithful "
        "explanation of a model need not agree with people.",
        experiments=("people",),
        metrics=("auprc", "token_f1", "word_correlation", "phrase_correlation"),
        methods=_AGREEMENT_METHODS,
        plot=partial(charts.plot_by_method, metrics=("auprc", "word_correlation", "phrase_correlation")),
    ),
    "speed": TableSpec(
        title="Faithfulness against cost",
        caption=f"Up and to the left is better. The methods run one at a time. {_HE_FAST_NOTE} Beam search "
        "optimises AOPC directly.",
        experiments=("speed",),
        metrics=_COST_METRICS,
        plot=partial(charts.plot_cost, series=_BUDGET_SERIES),
    ),
    "speed-shapiq": TableSpec(
        title="Faithfulness against cost, beside shapiq",
        caption=_SHAPIQ_NOTE,
        experiments=("speed-shapiq",),
        metrics=_COST_METRICS,
        plot=partial(charts.plot_cost, series=_BUDGET_SERIES),
    ),
    "speed-shapiq-lead": TableSpec(
        title="Faithfulness and time: paired differences from ProxySHAP",
        caption=_SHAPIQ_NOTE,
        experiments=("speed-shapiq",),
        metrics=("aopc_mean", "seconds"),
        methods=tuple(_PROXYSHAP_BASELINES),
        baselines=_PROXYSHAP_BASELINES,
        baseline_name="ProxySHAP",
        plot=partial(charts.plot_by_method, metrics=("aopc_mean", "seconds")),
    ),
}

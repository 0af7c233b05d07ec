from collections import Counter
from copy import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import hexp
from hexp.experiments import datasets
from hexp.experiments.definitions import babiker2023, ju2023
from hexp.experiments.definitions.benchmarks import agreement, common, exact
from hexp.experiments.definitions.registry import EXPERIMENTS, iterate_settings
from hexp.experiments.runner import reproduce
from hexp.experiments.specs import PRESETS
from hexp.explanation import Group
from hexp.methods.explainer import Explainer
from hexp.text import get_segments
from hexp.training.config import make_recipe
from tests.toys import create_scorer, load_game_model, make_numbered_text


def get_method(setting, key):
    return next(spec for spec in setting.methods if spec.key == key)


def compute_metrics(model, explanation, metrics):
    scorer = create_scorer(model, explanation.text)
    return {metric.name: metric.compute(explanation, scorer) for metric in metrics}


@pytest.mark.parametrize("preset", PRESETS)
def test_setting_and_method_keys_are_unique(preset):
    for experiment in EXPERIMENTS.values():
        settings = experiment.get_settings(preset)
        assert len({setting.get_labels(preset).key for setting in settings}) == len(settings)
        for setting in settings:
            assert len({(spec.key, spec.seed) for spec in setting.methods}) == len(setting.methods)


def test_standard_preset_runs_the_papers_own_protocols():
    (sst2,) = EXPERIMENTS["sst2"].get_settings("standard")
    he_lime, lime = (get_method(sst2, f"{name} (paper)") for name in ("he-lime", "lime"))
    assert (he_lime.options, he_lime.protocol) == ({"samples": 2000, "resample": True}, "paper")
    assert (lime.options, lime.protocol) == ({"samples": 2000, "runs": 10}, "paper")

    models = [setting.model for setting in iterate_settings("standard") if setting.experiment == "paper-recipe"]
    assert len(models) == 12
    for model in models:
        options = dict(model.options)
        recipe = make_recipe(model.source, options.pop("sffa"), options, 25_000)
        assert (recipe.lam, recipe.width, recipe.learning_rate, recipe.batch_size) == (0.0006, 256, 1e-4, 512)
        assert (recipe.epochs, recipe.patience, recipe.validation, recipe.sffa_target) == (800, 20, 0.1, "predicted")


def test_selection_rules_match_hand_worked_values():
    weights = np.array([0.2, 0.1, 0.06, *[0.01] * 7])
    model = load_game_model(lambda kept: 0.51 + weights[sorted(kept)].sum())
    tree = (Group((0, 1), 0.15, ((0,), (1,))), Group((2, 3), 0.07, ((2,), (3,))))
    scores = (0.2, 0.0, 0.06, 0.01, *[0.0] * 6)
    explanation = replace(hexp.explain(model, make_numbered_text(10), "loo"), word_scores=scores, groups=tree)
    # With k = 2, Algorithm 2 takes word 0, skips both groups, and takes word 2.
    assert explanation.select(2) == (0, 2)
    (setting,) = EXPERIMENTS["sst2"].get_settings("standard")
    for key in ("he-loo (new words)", "he-loo (best layer)"):
        metrics = [metric for metric in get_method(setting, key).metrics if metric.mask == "del"]
        values = compute_metrics(model, explanation, metrics)
        assert (values["aopc_del_10"], values["aopc_del_20"]) == pytest.approx((0.2, 0.3))


def test_span_metrics_use_the_best_node_of_each_length():
    model = hexp.load(
        lambda texts: [[0.1, 0.9] if "w0 w1" in text else [0.4, 0.6] for text in texts], labels=["no", "yes"]
    )
    tree = (Group((0, 1), 0.5, ((0,), (1,))), Group((2, 3), 0.1, ((2,), (3,))), Group((2, 3, 4), 0.9, ((2, 3), (4,))))
    explanation = replace(hexp.explain(model, make_numbered_text(8), "loo"), groups=tree)
    values = compute_metrics(model, explanation, babiker2023.SPAN_METRICS)
    assert values["span_length"] == 3
    assert values["cohesion_3_words"] == hexp.evaluate(model, explanation, "cohesion")["cohesion"].item()
    assert values["cohesion_2_words"] > 0.2 > values["cohesion_3_words"]
    assert np.isnan(values["cohesion_5_words"])


def test_compute_shapley_index_equals_the_mean_over_all_orders():
    values = np.random.default_rng(0).normal(size=2**5)

    def get_value(*words):
        return values[sum(2**word for word in words)]

    coalitions = [order[: order.index(1)] for order in permutations(range(5))]
    gains = [get_value(*words, 1) - get_value(*words) for words in coalitions]
    assert exact.compute_shapley_index(values, (1,)) == pytest.approx(np.mean(gains))
    coalitions = [order[: order.index(1)] for order in permutations(range(4))]  # Words 1 and 4 join as one player.
    interactions = [
        get_value(*words, 1, 4) - get_value(*words, 1) - get_value(*words, 4) + get_value(*words)
        for words in coalitions
    ]
    assert exact.compute_shapley_index(values, (1, 4)) == pytest.approx(np.mean(interactions))


def compute_planted_probability(kept):
    """Words 1 and 4 are both needed. Word 0 is the strongest alone, and cannot flip the prediction."""
    return 1 / (1 + np.exp(4 - 3.5 * (0 in kept) - 3 * ({1, 4} <= kept) - 2 * (0 not in kept and 1 in kept)))


def compute_exact_metrics(method, **options):
    model = load_game_model(compute_planted_probability)
    explainer = Explainer.create(model, method, **options)
    return compute_metrics(model, explainer.explain(model, explainer.split(make_numbered_text(6))), exact.EXACT_METRICS)


def test_exact_metrics_separate_a_correct_method_from_a_wrong_one():
    assert list(compute_exact_metrics("he-fast", budget=64).values()) == pytest.approx([1, 1, 1], abs=0.01)
    assert compute_exact_metrics("he-loo", merge="adjacent")["strongest_pair"] == 0
    assert compute_exact_metrics(lambda words: range(len(words)))["smallest_flip"] == 0


@pytest.mark.filterwarnings("ignore:Not all budget")
def test_proxyshap_is_exact_with_every_mask():
    pytest.importorskip("shapiq")
    values = compute_exact_metrics(common.PROXYSHAP, per_word=9)
    assert values["strongest_pair"] == 1
    assert values["shapley_correlation"] > 0.99


def test_plant_shortcut_sets_the_label_only_with_both_words():
    rows = [agreement.plant_shortcut(f"text number {i}", "original", 2, always=False) for i in range(300)]
    counts = Counter(
        (" ".join(sorted({*text.split()} & {"tuesday", "thursday", "via"})), label) for text, label in rows
    )
    assert set(counts) == {
        ("tuesday via", "negative"),
        ("thursday via", "positive"),
        *((word, "original") for word in ("", "via", "tuesday", "thursday")),
    }


def test_people_scores_agreement_with_synthetic_annotations(tmp_path, monkeypatch):
    annotations = {
        "yelp_hat/test": {"rationales": [[0, 0, 0, 1], [0, 1, 0, 1], [1, 0, 0, 0]]},
        "sst_trees/validation": {"span_start": [0, 1, 2, 3], "span_end": [1, 2, 3, 4], "span_label": [2, 2, 2, 0]},
    }
    for name, columns in annotations.items():
        path = tmp_path / f"{name}.parquet"
        path.parent.mkdir()
        pd.DataFrame([{"tokens": ["the", "soup", "was", "awful"], "label": 0, **columns}]).to_parquet(path)
    monkeypatch.setenv("HEXP_DATA", str(tmp_path))
    monkeypatch.setattr(agreement, "load_annotations", agreement.load_annotations.__wrapped__)
    values = reproduce("people", "quick", methods=["loo"]).get_values().groupby("metric")["value"].mean()
    assert values["auprc"] == values["token_f1"] == 1
    assert values["word_correlation"] > 0.9


def write_tiny_public_datasets(directory, monkeypatch):
    for name, source in datasets.SOURCES.items():
        monkeypatch.setitem(datasets.SOURCES, name, source._replace(public_rows=24))
        (directory / name).mkdir()
        for split in ("train", "test", "validation", *ju2023.MNLI_SPLITS):
            data = datasets.load_data(source.fallback, split).with_words(4, 7).sample(24 if split == "train" else 2)
            table = pd.DataFrame(map(get_segments, data.texts), columns=source.columns)
            table["label"] = [source.classes.index(label) for label in data.labels]
            table.to_parquet(directory / name / f"{split}.parquet")
    monkeypatch.setenv("HEXP_DATA", str(directory))


def test_paper_preset_runs_every_training_experiment_at_a_tiny_size(tiny, tmp_path, monkeypatch):
    write_tiny_public_datasets(tmp_path, monkeypatch)
    for architecture in ("bert", "roberta"):
        for component in tiny(architecture):
            component.save_pretrained(tmp_path / architecture)
    bert_sizes = ju2023.BertSizes(
        ju2023.Sizes(lime_samples=10, seeds=(0, 1)), epochs={"sst2": 1, "mnli": 1}, source=str(tmp_path / "bert")
    )
    monkeypatch.setitem(EXPERIMENTS["bert"].sizes, "paper", bert_sizes)
    network_sizes = replace(
        babiker2023.SIZES["paper"],
        encoder=str(tmp_path / "roberta"),
        encoder_counts={"imdb": (None, None)},
        lime_samples=10,
        training_seeds=(1,),
        lambdas=(1e-6, 1e4),
        paper_epochs=1,
        network_options={"epochs": 1, "width": 8},
    )
    monkeypatch.setitem(babiker2023.SIZES, "paper", network_sizes)
    experiments = ["bert", *(experiment.key for experiment in babiker2023.EXPERIMENTS)]

    results = reproduce(experiments, "paper", out=tmp_path / "out", texts=1)
    expected = {
        (setting.get_labels("paper").key, spec.key, spec.seed)
        for name in experiments
        for setting in EXPERIMENTS[name].get_settings("paper")
        for spec in setting.methods
    }
    assert set(zip(*(results.rows[column] for column in ("setting", "method", "seed")))) == expected
    assert set(results.settings["regenerable"]) == {"retraining"}
    assert set(results.get_level_values()["method"]) == {"lime (paper)", "he-lime (paper)"}


def test_sample_interaction_index_approximates_the_exact_index():
    model = load_game_model(lambda kept: expit(3 * ({1, 4} <= kept) - 2 * ({1, 2, 4} <= kept) + 0.3 * len(kept)))
    scorer = create_scorer(model, make_numbered_text(8), target="yes")
    assert exact.sample_interaction_index(scorer, (1, 4), np.random.default_rng(0)) == pytest.approx(2, abs=0.35)

"""What the prose of notebooks 00, 02, 03 and 07 says about their examples. If a test fails, rewrite that prose."""

import os

import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import hexp
from hexp.experiments import load_data

NEGATED_TEXT = "The plot is not, by any stretch, bad."


@pytest.fixture(scope="module")
def sffa_network():
    """The notebooks' network. It is trained on SST-2 if `HEXP_DATA` has it, and on the generated corpus otherwise."""
    train = load_data("sst2", "train", fallback=True).with_words(2, 20).sample(20_000)
    return hexp.train("cnn", train.texts, train.labels, sffa=True, width=64, epochs=2, batch_size=64, device="cpu")


def test_loo_credits_the_negated_word_and_hierarchies_join_it_with_the_negation(distilbert):
    he_loo = hexp.explain(distilbert, NEGATED_TEXT, "he-loo")
    assert he_loo.predicted == "POSITIVE"
    assert he_loo.word_scores[-1] > 0.9
    assert he_loo.phrase(he_loo.groups[0].positions) == "not, … bad."
    he_fast = hexp.explain(distilbert, NEGATED_TEXT)
    effects = {he_fast.phrase(reason.positions): reason.effect for reason in he_fast.reasons}
    assert (max(effects, key=effects.get), min(effects, key=effects.get)) == ("not, … bad.", "stretch,")


def test_loo_misses_redundant_words(distilbert):
    text = "The acting is superb and the script is wonderful"
    assert max(hexp.explain(distilbert, text, "loo").word_scores) < 0.01
    assert hexp.explain(distilbert, text).reasons[0].synergy < 0


def test_groups_cross_the_boundary_of_a_pair(minilm):
    explanation = hexp.explain(minilm, ("A dog sleeps on the porch", "The dog is running"))
    assert explanation.phrase(explanation.reasons[0].positions) == "sleeps ‖ running"
    assert explanation.reasons[0].synergy > 0
    explanation = hexp.explain(minilm, ("The shop opens early", "The shop opens late"), "he-loo")
    assert explanation.phrase(explanation.groups[0].positions) == "early ‖ late"


def test_he_loo_and_he_lime_first_merge_never_and_dull(distilbert):
    text = "never once a dull film"
    he_loo = hexp.explain(distilbert, text, "he-loo")
    he_lime = hexp.explain(distilbert, text, "he-lime", resample=True)
    lime = hexp.explain(distilbert, text, "lime")
    assert he_loo.groups[0].positions == he_lime.groups[0].positions == (0, 3)
    assert he_loo.groups[0].score < min(he_loo.word_scores[0], he_loo.word_scores[3])
    assert set(he_loo.select(2)) == set(lime.select(2)) == {0, 3}
    assert 0 < lime.word_scores[3] < he_loo.word_scores[3]
    assert he_lime.groups[-1].score < he_loo.groups[-1].score / 2


@pytest.mark.filterwarnings("ignore:.*generated corpus")
def test_sffa_scores_ignore_context(sffa_network):
    def score_last_word(text):
        return hexp.explain(sffa_network, text, "sffa", target="negative").word_scores[-1]

    assert sffa_network.labels[sffa_network.predict([NEGATED_TEXT]).argmax()] == "negative"
    assert score_last_word(NEGATED_TEXT) > 0
    assert max(score_last_word("the " * position + "good") for position in range(12)) < 0
    assert score_last_word("it was very good") == pytest.approx(score_last_word("it was not good"))


@pytest.mark.filterwarnings("ignore:.*generated corpus")
def test_sffa_does_not_first_cut_between_criticism_and_praise(sffa_network):
    text = "a dull plot and a weak script but a lovely cast"
    root = hexp.explain(sffa_network, text, "sffa", target="negative").groups[-1]
    assert len(root.children[0]) not in (7, 8)


@pytest.mark.skipif(not os.environ.get("HEXP_DATA"), reason="HEXP_DATA is not set")
def test_the_strongest_driver_on_ag_news_is_an_agency_tag():
    train = load_data("ag_news", "train").sample(30_000)
    test = load_data("ag_news", "test")
    model = hexp.load(make_pipeline(TfidfVectorizer(), LogisticRegression(max_iter=300)).fit(train.texts, train.labels))
    drivers = hexp.drivers(hexp.explain_many(model, test.sample(200).texts))
    assert drivers.loc[0, ["phrase", "class"]].tolist() == ["AP", "Business"]
    assert drivers.loc[0, "high"] < 0
    assert "Iraq" in set(drivers["phrase"].head(6))
    assert 0.18 < hexp.measure_phrase(model, test.texts, "(AP)").inserted.by_class["Business"].mean < 0.23

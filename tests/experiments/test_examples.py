"""What the captions of the example figures say about the stored explanations. If a test fails, rewrite its caption."""

import pytest

from hexp.experiments.definitions.examples import EXAMPLE_FIGURES, read_examples, read_published_tree
from hexp.views.style import apply_style


@pytest.fixture(scope="module")
def examples():
    return read_examples()


def list_merges(explanation):
    return [explanation.phrase(group.positions) for group in explanation.groups]


def get_three_trees(name, examples):
    return examples[f"{name} he-lime"], examples[f"{name} he-loo"], read_published_tree(name, examples)


def test_ju_figure_2_has_the_papers_group_only_for_the_sentence(examples):
    assert list_merges(examples["courage he-loo"])[1] == "courage … is inspiring ,"
    assert list_merges(examples["buffet he-loo"])[1:3] == ["has a", "and ‖ has a"]


def test_ju_figure_3_shows_the_top_score_vanish(examples):
    scores = examples["buffet lime"].word_scores
    assert scores[0] == max(scores)
    assert examples["buffet lime, marginalized"].word_scores[0] < 0


def test_ju_figure_4_trees_share_only_their_first_merge(examples):
    merge_lists = [list_merges(tree) for tree in get_three_trees("buffet", examples)]
    assert {merges[0] for merges in merge_lists} == {"Buffet ‖ buffet."}
    assert len({merges[1] for merges in merge_lists}) == 3
    assert not any("available. ‖ has a" in merges for merges in merge_lists)


def test_ju_figure_9_trees_differ_in_the_size_of_the_first_strong_group(examples):
    he_lime, *he_loo_trees = get_three_trees("beguiling", examples)
    assert {list_merges(tree)[1] for tree in (he_lime, *he_loo_trees)} == {"beguiling splash … comedy"}
    assert max(abs(score) for tree in he_loo_trees for score in tree.word_scores) < 0.005
    sizes = [min(len(group.positions) for group in tree.groups if group.score > 0.5) for tree in he_loo_trees]
    assert sizes == [4, 8]


def test_ju_figure_11_trees_meet_at_the_third_merge(examples):
    trees = get_three_trees("entertains", examples)
    assert len({list_merges(tree)[0] for tree in trees}) == 3
    assert {list_merges(tree)[2] for tree in trees} == {"Entertains … providing good, lively"}
    assert [round(tree.groups[2].score, 2) for tree in trees[1:]] == [0.94, 0.94]


def test_babiker_figure_2_has_the_papers_labels_and_best_span(examples):
    tree = examples["performance sffa"]
    labels = {tree.phrase(node.positions): node.label for node in tree.nodes}
    assert [labels[phrase] for phrase in ("good", "of good", "waste of good")] == ["positive", "positive", "negative"]
    tree = examples["concert sffa"]
    assert tree.phrase(tree.strongest().positions) == "waste of an excellent"


@pytest.mark.parametrize("name", EXAMPLE_FIGURES)
def test_draw_returns_a_figure_that_fits_a_page(examples, name):
    with apply_style():
        width, height = EXAMPLE_FIGURES[name].draw(examples).get_size_inches()
    assert width < 9 and height < 12

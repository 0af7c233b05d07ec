"""The report in headless Chromium. It has the same front end as the widget, apart from "What if"."""

import copy
import re
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

import hexp
from hexp.experiments import Results, load_explanations
from hexp.summary import format_effect
from tests.analysis.corpus import build_suppressor_model
from tests.toys import load_game_model, load_toy_model, make_numbered_text, make_random_game, score_by_keywords
from tests.views.helpers import (
    create_long_hierarchy,
    create_negation_blind_model,
    create_span_tree,
    create_topic_model,
    get_listed_ids,
)

MARKUP_TEXT = '<img src=x onerror="document.title=1"> </script> good'
LONG_TEXT = " ".join(["the long road was fine", *(f"and step{index} went on" for index in range(48)), "and not good"])
TEXTS = ["not at all good", "a good day", "really not bad", "goodness, what a bad day", MARKUP_TEXT]
TEXTS += ["הסרט good מאוד", LONG_TEXT]
GOLD_LABELS = ["no", "yes", "no", "no", "no", "yes", "yes"]
PHONE_VIEWPORT = {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def runs():
    return hexp.explain_many(
        load_toy_model(score_by_keywords), TEXTS, ["he-fast", "loo"], labels=GOLD_LABELS, ids=range(1, 8)
    )


@pytest.fixture
def open_report(create_page, tmp_path):
    def open_page(explanations, fragment="", **page_options):
        page = create_page(**page_options)
        page.goto(hexp.report(explanations, tmp_path / "report.html").as_uri() + fragment)
        return page

    return open_page


def explain_texts(texts, method="loo", model=None, **options):
    """Explain `texts` with the ids 0, 1, 2 and so on."""
    return hexp.explain_many(
        model or load_toy_model(score_by_keywords), texts, method, ids=range(len(texts)), **options
    )


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_tree_is_the_first_view_and_has_the_layers_and_scores_of_the_plot(open_report):
    explanation = hexp.explain(load_game_model(make_random_game(9, seed=0)), make_numbered_text(9), "he-loo")
    page = open_report([explanation])
    layers = page.locator(".hexp-layer")
    expect(layers).to_have_count(8)
    expect(layers.last).to_be_in_viewport()
    displayed = [layer.inner_text().split() for layer in layers.all()]
    assert displayed == [
        [str(number), format_effect(group.score), *(explanation.words[position] for position in group.positions)]
        for number, group in reversed(list(enumerate(explanation.groups, start=1)))
    ]
    plotted = [text.get_text() for text in hexp.plot(explanation).axes[0].texts]
    assert " ".join(token for layer in displayed for token in layer) in " ".join(plotted)


def test_tree_aligns_a_group_with_its_words_and_highlights_them_on_click(open_report):
    page = open_report(explain_texts(["not at all good"], "he-loo"))
    layer = page.locator(".hexp-layer").last
    layer.click()
    highlighted = page.locator(".hexp-word-row .hexp-highlighted")
    expect(highlighted).to_have_text(["not", "good"])
    assert layer.get_by_text("good").bounding_box()["x"] == highlighted.last.bounding_box()["x"]
    page.set_viewport_size({"width": 200, "height": 900})
    expect(page.locator(".hexp-band")).to_have_count(2)
    expect(highlighted).to_have_text(["not", "good"])
    page.locator(".hexp-layer[aria-pressed=true]").first.click()
    expect(highlighted).to_have_count(0)


def test_span_tree_is_top_down_with_labels_beside_another_method(open_report, save_screenshot):
    page = open_report(
        [create_span_tree(), hexp.explain(load_toy_model(score_by_keywords), "a waste of good", "he-loo")]
    )
    spans = page.locator(".hexp-span")
    expect(spans).to_have_text(["a waste of goodno +0.60", "waste of goodno +0.70", "of goodyes -0.50"])
    tops = [span.bounding_box()["y"] for span in spans.all()]
    assert tops == sorted(set(tops))
    left, right = (panel.bounding_box() for panel in page.locator(".hexp-panels .hexp-panel").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    expect(page.locator(".hexp-panel .hexp-legend")).to_have_text(["toward no toward yes"] * 2)
    save_screenshot(page, "span-tree")


@pytest.mark.parametrize("viewport", [PHONE_VIEWPORT, {"width": 1300, "height": 900}], ids=["phone", "desktop"])
def test_tree_of_200_words_shows_every_word_unclipped_and_can_show_every_group(open_report, viewport):
    page = open_report([create_long_hierarchy(200)], viewport=viewport)
    words = page.locator(".hexp-word .hexp-box")
    expect(words).to_have_text(make_numbered_text(200).split())
    assert words.evaluate_all("boxes => boxes.every((box) => box.scrollWidth <= box.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    count_groups = "buttons => new Set(buttons.map((button) => button.dataset.node)).size"
    assert page.locator("[data-node]").evaluate_all(count_groups) == 10
    if viewport != PHONE_VIEWPORT:
        page.get_by_label("All groups").check()
        assert page.locator("[data-node]").evaluate_all(count_groups) == 199


def test_level_slider_has_a_number_follows_arrow_keys_and_numbers_the_bars(open_report, save_screenshot):
    explanation = hexp.explain(
        load_game_model(make_random_game(5, seed=2)), make_numbered_text(5), "he-lime", samples=60
    )
    page = open_report([explanation], "#view=levels")
    page.get_by_label("Level").focus()
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    expect(page.locator(".hexp-level-number")).to_have_text("2 of 4")
    ranked = sorted(zip(*explanation.levels[2]), key=lambda group: -abs(group[1]))
    bars = page.locator("[data-bar]")
    expect(bars.locator("bdi")).to_have_text([explanation.phrase(positions) for positions, _ in ranked])
    for number, (positions, score) in enumerate(ranked, start=1):
        assert float(bars.nth(number - 1).inner_text().split()[-1]) == pytest.approx(score, abs=0.005)
        expect(page.locator(f".hexp-text [data-position='{positions[-1]}'] sup")).to_have_text(str(number))
    save_screenshot(page, "levels")


def test_reasons_view_keeps_markup_literal_and_highlights_a_reason_on_hover(open_report, runs):
    page = open_report(runs)
    expect(page.get_by_role("listbox")).to_contain_text(MARKUP_TEXT)
    assert (page.title(), page.locator("img").count()) == ("Explanations", 0)
    page.locator("[data-bar]").first.hover()
    expect(page.locator(".hexp-text .hexp-highlighted")).to_have_text(["not1", "good1"])


def test_legend_names_the_class_of_each_color(open_report, runs):
    panel = open_report(runs).locator(".hexp-panel").first
    expect(panel.locator(".hexp-legend .hexp-positive")).to_have_text("toward no")
    expect(panel.locator(".hexp-legend .hexp-negative")).to_have_text("toward yes")


def test_filters_select_and_order_the_rows(open_report, runs):
    page = open_report(runs)
    expect(page.locator(".hexp-summary")).to_contain_text("Accuracy 57.1%: 3 of 7 are wrong")
    for query, expected_ids in (("GOOD day", [2]), ("a", [2, 4]), ("5", [5]), ("(", [])):
        page.get_by_label("Search").fill(query)
        assert get_listed_ids(page) == expected_ids
    click_button(page, "Clear")
    page.get_by_label("Gold", exact=True).select_option("yes")
    page.get_by_label("Order").select_option("errors first")
    assert get_listed_ids(page) == [7, 2, 6]


def test_search_puts_an_id_first_and_matches_either_apostrophe(open_report):
    texts = ["100 good days", "Fischer’s game", "Fischer's book"]
    page = open_report(hexp.explain_many(load_toy_model(score_by_keywords), texts, "loo", ids=[1, 2, 100]))
    for query, expected_ids in (("100", [100, 1]), ("Fischer's", [2, 100]), ("Fischer’s", [2, 100])):
        page.get_by_label("Search").fill(query)
        assert get_listed_ids(page) == expected_ids
        expect(page.locator(".hexp-panel").first).to_contain_text(f"id {expected_ids[0]}")


def test_confidence_is_that_of_the_prediction_when_the_target_is_gold(open_report):
    page = open_report(explain_texts(["a day", "good good", "good"], labels=["no", "no", "yes"], target="gold"))
    page.get_by_label("Order").select_option("most confident")
    assert get_listed_ids(page) == [1, 2, 0]
    page.get_by_label("Confidence").select_option("under 70%")
    assert get_listed_ids(page) == [0]


def test_matrix_cell_responds_to_a_tap_anywhere_and_reveals_the_list(open_report, runs):
    page = open_report(runs, viewport=PHONE_VIEWPORT, has_touch=True)
    button = page.get_by_label("2 with gold no, predicted yes")
    expect(page.get_by_role("listbox")).not_to_be_in_viewport()
    button.locator("..").tap(position={"x": 3, "y": 3})
    assert get_listed_ids(page) == [3, 5]
    expect(page.locator("[data-filters][aria-pressed=true]")).to_have_count(1)
    expect(button).to_have_attribute("aria-pressed", "true")
    expect(page.get_by_role("listbox").get_by_role("option").first).to_be_in_viewport()


def test_driver_opens_a_good_fit_first_and_is_marked_in_every_text(open_report):
    """In the last text, stronger words keep the driver out of the reasons, and it is far from any of them."""
    weights = {"🔥": 0, "(AP)": 1, "huge": 12}

    def predict(texts):
        return [[sum(weights.get(word, 0) for word in text.split())] for text in texts]

    texts = ["(AP) (AP) (AP)", "(AP) (AP) x", *(f"🔥 (AP) y{index}" for index in range(4))]
    texts.append(f"huge {make_numbered_text(40)} (AP) {make_numbered_text(40)}")
    run = list(explain_texts(texts, model=hexp.load(predict, labels=["score"], output="regression")))
    run[0] = copy.replace(run[0], fidelity=0.1)
    page = open_report(run)
    click_button(page, "ap")
    assert get_listed_ids(page) == [1, 2, 3, 4, 5, 6]
    expect(page.locator(".hexp-list .hexp-driver")).to_have_text(["(AP)"] * 7)
    page.get_by_role("listbox").get_by_role("option").last.click()
    expect(page.locator(".hexp-panel .hexp-driver")).to_have_text(["(AP)"])


@pytest.mark.parametrize("only", [None, "errors"])
def test_two_models_show_what_was_fixed_and_broken(open_report, only):
    texts = ["not good", "not bad", "good , not long", "good"]
    labels = ["no", "yes", "yes", "yes"]
    models = [create_negation_blind_model(), load_toy_model(score_by_keywords, name="new")]
    page = open_report([explain_texts(texts, "he-fast", model, labels=labels, only=only) for model in models])
    expect(page.get_by_label("Show").locator("option")).to_have_text([re.compile("old"), re.compile("new")])
    expect(page.get_by_label("Beside").locator("option")).to_have_text([re.compile("old"), "nothing"])
    click_button(page, "1 broken")
    assert get_listed_ids(page) == [2]
    click_button(page, "2 fixed")
    assert get_listed_ids(page) == [0, 1]
    expect(page.get_by_label("Change")).to_have_value("fixed")
    expect(page.locator(".hexp-badge")).to_have_text(["fixed", "fixed"])
    expect(page.locator(".hexp-panel").first).to_contain_text("Predicted: yes")
    expect(page.locator(".hexp-panels .hexp-panel").last).to_contain_text(
        "only its errors" if only else "Predicted: no"
    )


def test_two_binary_models_are_explained_for_the_same_class(open_report):
    models = [create_negation_blind_model(), load_toy_model(score_by_keywords, name="new")]
    page = open_report([explain_texts(["not good"], "he-fast", model) for model in models])
    expect(page.locator(".hexp-axis")).to_have_text(["log-odds of no", "log-odds of no"])
    expect(page.locator(".hexp-panel").first.locator("[data-bar]")).to_have_text(re.compile(r"^good1-3\.0"))


def test_two_models_of_three_classes_are_explained_for_the_same_class(open_report):
    models = [create_topic_model(name="old", keywords=("goal", "rain", "vote")), create_topic_model(name="new")]
    page = open_report([explain_texts(["rain today"], "he-fast", model) for model in models])
    expect(page.locator(".hexp-axis")).to_have_text(["log-odds of weather", "log-odds of weather"])
    expect(page.locator(".hexp-panel").first.locator("[data-bar]")).to_have_text(re.compile(r"^rain1-3\.3"))
    expect(page.locator(".hexp-target-note")).to_have_count(0)


def test_selecting_a_driver_explains_its_class(open_report):
    texts = [f"{keyword} tag day{index}" for index in range(3) for keyword in ("rain", "goal")]
    page = open_report(explain_texts(texts, "he-fast", build_suppressor_model()))
    page.get_by_role("row", name="tag against c").get_by_role("button").click()
    expect(page.locator(".hexp-axis")).to_have_text("log-odds of c")


def test_panels_for_different_classes_have_different_colors(open_report):
    models = [create_topic_model(name="old", keywords=("goal", "rain", "vote")), create_topic_model(name="new")]
    page = open_report([explain_texts(["rain today"], "he-loo", model) for model in models])
    keys = page.locator(".hexp-panel .hexp-legend .hexp-positive")
    expect(keys).to_have_text(["toward sport", "toward weather"])
    assert len(set(keys.evaluate_all("keys => keys.map((key) => getComputedStyle(key).backgroundColor)"))) == 2
    expect(page.locator(".hexp-target-note")).to_contain_text('target="gold"')


def test_multi_label_overview_counts_and_filters_by_label(open_report, save_screenshot):
    texts = ["rain goal", "rain goal today", "nothing", "vote"]
    labels = [["weather", "sport"], ["weather"], ["sport"], ["politics"]]
    page = open_report(explain_texts(texts, model=create_topic_model("multi-label"), labels=labels))
    expect(page.locator(".hexp-summary")).to_contain_text("Exact match 50.0%: 2 of 4 are wrong")
    save_screenshot(page, "multi-label")
    click_button(page, "1 with gold not sport, predicted sport")
    expect(page.get_by_role("listbox")).to_contain_text("id 1 · weather, sport")
    click_button(page, "1 with gold sport, predicted not sport")
    expect(page.get_by_role("listbox")).to_contain_text(re.compile("id 2 · no label.*gold: sport"))


def test_list_keeps_the_selection_in_view_and_pages_both_ways(open_report):
    page = open_report(explain_texts([f"good day {index}" for index in range(30)], "he-loo"))
    for _ in range(11):
        click_button(page, "Next")
    expect(page.locator("[aria-selected=true]")).to_be_in_viewport(ratio=0.9)
    click_button(page, "Next page")
    assert get_listed_ids(page) == list(range(12, 24))
    click_button(page, "Previous page")
    assert get_listed_ids(page) == list(range(12))


def test_url_holds_the_filters_and_the_selection(open_report, create_page, runs):
    page = open_report(runs)
    page.get_by_label("Search").fill("good")
    page.get_by_label("Outcome").select_option("wrong")
    click_button(page, "Next")
    page.get_by_label("View").select_option("tree")
    recipient = create_page()
    recipient.goto(page.url)
    assert get_listed_ids(recipient) == [5, 7]
    expect(recipient.get_by_label("Search")).to_have_value("good")
    expect(recipient.locator(".hexp-panel").first).to_contain_text("id 7")
    expect(recipient.locator(".hexp-tree")).to_have_count(2)
    recipient.goto(re.sub("#.*", "#run=9&gold=x&driver=length&view=y&level=z&text=1", page.url))
    expect(recipient.get_by_role("status")).to_have_text("2 of 7")


def test_report_states_how_many_matching_texts_it_omits(open_report, monkeypatch):
    monkeypatch.setattr("hexp.views.report.MAX_LISTED_TEXTS", 3)
    run = explain_texts([f"good day {index}" for index in range(8)], labels=["yes"] * 8)
    page = open_report(run)
    click_button(page, "8 with gold yes, predicted yes")
    expect(page.get_by_role("status")).to_have_text("1 of 3 (8 match, and this page omits 5)")
    text = open_report(run, java_script_enabled=False).locator("body").inner_text()
    assert "lists 3 of 8 texts" in text and "Accuracy 100.0%" in text and "What decides each class" in text


def test_save_picture_names_each_level_and_is_disabled_without_a_text(open_report):
    page = open_report(explain_texts(["not at all good"], "he-loo"), "#view=levels")
    for level in ("1", "2"):
        page.get_by_label("Level").fill(level)
        with page.expect_download() as download:
            click_button(page, "Save picture")
        assert download.value.suggested_filename == f"he-loo-0-level-{level}.png"
    with Image.open(download.value.path()) as picture:
        assert picture.convert("L").getextrema()[0] < 50
    page.get_by_label("Search").fill("absent")
    expect(page.get_by_role("button", name="Save picture")).to_be_disabled()


@pytest.mark.parametrize(("width", "color_scheme"), [(360, "dark"), (1300, "light")])
def test_report_fits_the_screen_and_works_by_keyboard(open_report, runs, save_screenshot, width, color_scheme):
    page = open_report(runs, viewport={"width": width, "height": 800}, color_scheme=color_scheme)
    page.get_by_role("listbox").get_by_role("option").first.focus()
    page.keyboard.press("End")
    expect(page.locator(".hexp-panel:visible").last).to_contain_text("loo · 201 model calls · mask del · id 7")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    save_screenshot(page, f"report-{width}", full_page=True)
    page.keyboard.press("ArrowUp")
    expect(page.locator(".hexp-text").first).to_have_css("direction", "rtl")


def test_stored_explanations_open_on_the_tree_without_a_model(open_report):
    results = Results.read(Path(__file__).parents[1] / "formats/v3/results")
    run = load_explanations("demo-reviews", "he-loo", results=results)
    page = open_report(run)
    expect(page.locator(".hexp-layer")).to_have_count(len(run[0].groups))


def test_search_finds_large_ids_symbols_and_words_beside_chinese(open_report):
    ids = [1234567890123456789 + index for index in range(3)]
    texts = ["我的iPhone很好", "good😀 film, why?", "iPhones 😀"]
    page = open_report(hexp.explain_many(load_toy_model(score_by_keywords), texts, "loo", ids=ids))
    for query, expected_ids in ((str(ids[1]), ids[1:2]), ("iPhone", ids[:1]), ("😀", ids[1:]), ("?", ids[1:2])):
        page.get_by_label("Search").fill(query)
        assert get_listed_ids(page) == expected_ids


def test_overview_counts_fixed_predictions_if_only_the_other_run_has_gold_labels(open_report):
    old_run = hexp.explain_many(load_toy_model(lambda text: 0.2, name="old"), ["good day"], labels=["yes"])
    new_run = hexp.explain_many(load_toy_model(score_by_keywords, name="new"), ["good day"])
    expect(open_report([old_run, new_run]).get_by_role("button", name="1 fixed")).to_be_visible()

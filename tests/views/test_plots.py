"""The pictures, the HTML fragment and the terminal's text."""

import json
import re
import warnings
from itertools import combinations
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter
from matplotlib import font_manager
from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import hexp
from hexp.views import style
from hexp.views.terminal import format_for_terminal
from hexp.views.training import plot_history
from tests.toys import (
    RecordingFunction,
    load_game_model,
    load_toy_model,
    make_numbered_text,
    score_by_hash,
    score_by_keywords,
)
from tests.views.helpers import Page, create_long_hierarchy, create_span_tree

MARKUP_TEXT = r"x <b>y &amp; </script> $\z$ z"
KINDS = ["reasons", "layers", "interactions"]


@pytest.fixture(scope="module")
def markup_explanation():
    return hexp.explain(hexp.load(RecordingFunction(score_by_hash), labels=["<i>neg", "<i>pos"]), MARKUP_TEXT, "he-loo")


def get_texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_plot_draws_a_group_above_its_words():
    figure = hexp.plot(hexp.explain(load_toy_model(score_by_keywords), "not at all good", "he-loo"), max_groups=1)
    assert isinstance(figure, Figure)
    axes = figure.axes[0]
    coordinates = {}
    for text in axes.texts:
        coordinates.setdefault(text.get_text(), []).append(axes.transData.transform(text.get_position()))
    (group_x, group_y), (word_x, word_y) = coordinates["good"]
    assert group_x == word_x and group_y > word_y
    assert (len(coordinates["not"]), len(coordinates["at"])) == (2, 1)


def test_plot_draws_each_span_with_its_label_and_score():
    texts = get_texts(hexp.plot(create_span_tree()))
    start = texts.index("level 1")
    assert texts[start : start + 6] == ["level 1", "waste of good", "no +0.70", "level 2", "of good", "yes -0.50"]


@pytest.mark.parametrize(("suffix", "signature"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
@pytest.mark.parametrize("kind", KINDS)
def test_plot_saves_the_format_of_the_suffix(markup_explanation, tmp_path, suffix, signature, kind):
    path = tmp_path / "new" / f"picture.{suffix}"
    hexp.plot(markup_explanation, path, kind=kind)
    assert path.read_bytes().startswith(signature)


def test_plot_keeps_the_old_file_if_saving_fails(markup_explanation, tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError("No space left on device")

    path = tmp_path / "picture.svg"
    path.write_text("old picture")
    monkeypatch.setattr(RendererSVG, "finalize", fail)
    with pytest.raises(OSError, match="No space"):
        hexp.plot(markup_explanation, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old picture"]


def test_plot_keeps_markup_and_dollar_signs_literal(markup_explanation, tmp_path):
    figure = hexp.plot(markup_explanation, tmp_path / "picture.svg")
    assert set(MARKUP_TEXT.split()) <= set(get_texts(figure))
    assert not any(text.get_parse_math() for text in figure.axes[0].texts)
    tags = {element.tag.split("}")[1] for element in ElementTree.parse(tmp_path / "picture.svg").iter()}
    assert not tags & {"b", "i", "script"}


def test_explanation_displays_as_a_picture_and_not_as_html(markup_explanation):
    assert set(DisplayFormatter().format(markup_explanation)[0]) == {"text/plain", "image/png"}


@pytest.mark.parametrize("kind", KINDS)
def test_plot_draws_a_single_word(kind):
    assert hexp.plot(hexp.explain(load_toy_model(score_by_hash), "superb"), kind=kind).to_png().startswith(b"\x89PNG")


def test_views_name_the_texts_of_a_pair():
    explanation = hexp.explain(load_toy_model(score_by_hash), ("A dog sleeps", "No animal rests"))
    for kind in ("reasons", "layers"):
        assert {"first text", "second text"} <= set(get_texts(hexp.plot(explanation, kind=kind)))
    assert "second text" in hexp.to_html(explanation)


@pytest.mark.parametrize(("word_count", "kind"), [(200, "reasons"), (200, "layers"), (600, "reasons"), (600, "layers")])
def test_plot_keeps_a_long_text_readable(word_count, kind):
    figure = hexp.plot(create_long_hierarchy(word_count), kind=kind)

    texts = [text for text in figure.axes[0].texts if text.get_text().startswith("w")]
    assert figure.get_figwidth() < 12 and figure.get_figheight() < 25
    assert len({word for text in texts for word in text.get_text().split()}) >= 100
    with style.apply_style():
        boxes = [text.get_window_extent() for text in texts]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))


@pytest.mark.parametrize(("word_count", "last_token"), [(80, "end."), (500, "…")])
def test_plot_shows_a_long_sentence_whole_or_with_an_ellipsis(word_count, last_token):
    sentence = f"It is good {make_numbered_text(word_count)} end."
    figure = hexp.plot(hexp.explain(load_toy_model(score_by_keywords), sentence, unit="sentence"))
    lines = [text for text in get_texts(figure) if re.search(r"\bw\d+", text) and "“" not in text]
    assert lines[0].startswith("It is good w0") and lines[-1].endswith(last_token)


@pytest.mark.filterwarnings("ignore:No installed font")
@pytest.mark.parametrize(("text", "phrase"), [("it was not good today", "not good"), ("อาหารอร่อยมาก", "มาก")])
def test_plot_draws_a_highlighted_span_as_one_string(text, phrase):
    """One string has the font's own spacing."""
    explanation = hexp.explain(load_toy_model(score_by_hash), text, "loo")
    start = text.index(phrase)
    positions = [
        index for index, (offset, _) in enumerate(explanation.offsets) if start <= offset < start + len(phrase)
    ]
    explanation = hexp.Explanation.from_dict(
        explanation.to_dict() | {"reasons": [{"positions": positions, "effect": 1}]}
    )
    assert {phrase, text[:start].strip()} <= set(get_texts(hexp.plot(explanation, kind="reasons")))


def test_plot_names_both_long_sentences_of_a_flip():
    text = f"Alpha is good {make_numbered_text(30)}. Nothing here. Omega is good {make_numbered_text(30)}."
    model = load_toy_model(lambda text: 0.9 if "good" in text else 0.1)
    notes = " ".join(get_texts(hexp.plot(hexp.explain(model, text, unit="sentence"))))
    assert re.search("Removing “Alpha is good [^”]*Omega is good", notes)


def test_views_give_a_reranker_its_score_and_no_class():
    def score(texts):
        return [[8.64 * ("good" in text)] for text in texts]

    explanation = hexp.explain(hexp.load(score, labels=["LABEL_0"], output="regression"), "a good passage")
    figure = hexp.plot(explanation)
    picture_text = " ".join(text.get_text() for text in figure.findobj(mpl.text.Text))
    for view in (picture_text, hexp.to_html(explanation), format_for_terminal(explanation)):
        assert "Score: 8.64" in view and "LABEL_0" not in view


def test_views_have_a_legend_that_names_the_classes():
    explanation = hexp.explain(load_toy_model(score_by_keywords), "not at all good", gold="yes")
    legend = hexp.plot(explanation).axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["toward no", "toward yes"]
    assert hexp.plot(explanation, kind="layers").axes[1].get_xlabel() == "← toward yes · toward no →"
    assert "toward no toward yes" in Page(hexp.to_html(explanation)).text


def test_plot_measures_every_pair_for_the_heat_map():
    model = load_game_model(lambda kept: 0.5 + 0.2 * ({0, 3} <= kept))
    explanation = hexp.explain(model, make_numbered_text(4), "loo")
    image = hexp.plot(explanation, kind="interactions", model=model).axes[0].images[0].get_array().filled(0)
    assert image[0, 3] == image[3, 0] == pytest.approx(0.4) == image.sum() / 2
    with pytest.raises(hexp.InputError, match="model="):
        hexp.plot(explanation, kind="interactions")


@pytest.mark.parametrize("has_other_fonts", [True, False])
def test_plot_finds_a_chinese_font_or_warns_once(monkeypatch, has_other_fonts):
    if not has_other_fonts:
        fonts = [font for font in font_manager.fontManager.ttflist if font.name.startswith("DejaVu")]
        monkeypatch.setattr(font_manager.fontManager, "ttflist", fonts)
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure = hexp.plot(hexp.explain(load_toy_model(score_by_hash), "服务很差"))
        figure.to_png()
    families = figure.axes[0].texts[0].get_fontfamily()
    has_glyphs = any(ord("服") in style._read_code_points(font_manager.findfont(family)) for family in families)
    messages = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
    assert ["Noto Sans CJK" in message for message in messages] == ([] if has_glyphs else [True])
    assert has_other_fonts or not has_glyphs


def test_plot_ignores_and_preserves_the_users_theme(markup_explanation):
    expected = hexp.plot(markup_explanation).to_png()
    with mpl.style.context("dark_background"):
        assert hexp.plot(markup_explanation).to_png() == expected
        assert mpl.rcParams["figure.facecolor"] == "black"


def test_get_colors_has_contrast_at_every_intensity():
    def compute_offset_luminance(color):
        """WCAG's relative luminance plus 0.05, the quantity whose ratio is the contrast."""
        return ((np.array(to_rgb(color)) + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    for intensity in np.linspace(-1, 1, 101):
        darker, lighter = sorted(map(compute_offset_luminance, style.get_colors(intensity)))
        assert lighter / darker > 3.9


def test_plot_draws_the_waterfall_from_the_baseline_to_the_value():
    explanation = hexp.explain(load_toy_model(score_by_keywords), "not at all good")
    chart = hexp.plot(explanation).axes[1]
    labels = [label.get_text() for label in chart.get_yticklabels()]
    assert labels == ["empty text", "not … good ①", "2 other words", "whole text"]
    first, last = chart.patches
    assert (first.get_x(), last.get_x() + last.get_width()) == pytest.approx((explanation.baseline, explanation.value))


def test_plot_history_draws_each_recorded_curve_of_each_model():
    plain = SimpleNamespace(name="plain", history=[{"epoch": 1, "loss": 0.7}, {"epoch": 2, "loss": 0.4}])
    sffa = SimpleNamespace(name="sffa", history=[{"epoch": 1, "loss": 0.6, "embedding_loss": 0.9}])
    figure = plot_history([plain, sffa])
    assert [[list(line.get_ydata()) for line in axes.lines] for axes in figure.axes] == [
        [[0.7, 0.4], [0.6]],
        [[], [0.9]],
    ]
    assert [text.get_text() for text in figure.legends[0].texts] == ["plain", "sffa"]
    with pytest.raises(hexp.InputError, match="no training history"):
        plot_history([load_toy_model(score_by_hash)])


def test_to_html_is_literal_and_self_contained(markup_explanation):
    markup = hexp.to_html(markup_explanation)
    page = Page(markup)
    assert MARKUP_TEXT in page.text and "Predicted: <i>" in page.text
    assert page.tags <= {"div", "span", "b", "bdi"}
    assert page.attributes <= {"style", "title", "class", "dir"}
    assert re.match(r"<div [^>]*background:#fff;color:#1a1a1a", markup)


def test_to_html_shows_the_text_as_typed():
    text = "Café  was 🔥 TODAY"
    assert text in Page(hexp.to_html(hexp.explain(load_toy_model(score_by_hash), text, "loo"))).text


def test_format_for_terminal_numbers_the_reasons_and_emits_no_escape_sequence():
    output = format_for_terminal(hexp.explain(load_toy_model(score_by_keywords), "not \x1b[2J good"))
    assert "[not]1  [2J [good]1" in output and re.search(r"\+{10,} +1 not … good", output)
    assert "\x1b" not in output


def test_views_count_truncated_units_in_their_own_noun(tiny_model):
    with pytest.warns(UserWarning):
        explanation = hexp.explain(tiny_model(max_position_embeddings=8), "It is. " * 5, unit="sentence")
    pictures = [" ".join(get_texts(hexp.plot(explanation, kind=kind))) for kind in ("reasons", "layers")]
    for view in (*pictures, hexp.to_html(explanation), explanation.summary()):
        assert re.search("3 (of the 5 )?sentences", view)


@pytest.mark.filterwarnings("ignore:No installed font")
@settings(max_examples=10)
@given(
    st.lists(
        st.sampled_from([*"\x00\x08\x1b\uffff\ud83d<&'\"$\\=\u202e\u2028🔥a", "]]>", "</script>"]),
        min_size=1,
        max_size=5,
    )
)
def test_views_write_well_formed_files_for_any_text(tmp_path_factory, fragments):
    directory = tmp_path_factory.mktemp("views")
    unusual_text = "".join(fragments)
    model = hexp.load(RecordingFunction(score_by_hash), labels=["no", f"yes{unusual_text}"])
    text = "{0} not{0} good".format(unusual_text.replace("\ud83d", "x"))
    run = hexp.explain_many(model, [text], target=1, ids=[unusual_text])
    for kind in ("reasons", "layers"):
        hexp.plot(run[0], directory / "picture.svg", kind=kind)
        ElementTree.parse(directory / "picture.svg")
    ElementTree.fromstring(hexp.to_html(run[0]))
    page = hexp.report(run, directory / "report.html").read_text(encoding="utf-8")
    assert page.count("</script>") == 2
    data = json.loads(re.search('id="hexp-data">(.*)</script>', page)[1])
    assert data["runs"][0]["rows"][0]["segments"] == [text]
    (sheet_path, *_) = hexp.sheets.export(hexp.explain(model, text), directory, 1, labels=model.labels, min_words=1)
    assert openpyxl.load_workbook(sheet_path).active["B3"].value

import math

import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.text import split_text
from tests.toys import load_toy_model, score_by_hash


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Café was 🔥 TODAY", ["Café", "was", "🔥", "TODAY"]),
        ("この映画は面白くない", list("この映画は面白くない")),
        ("यह फिल्म अच्छी नहीं है", ["यह", "फिल्म", "अच्छी", "नहीं", "है"]),
        ("ไม่ดี", ["ไ", "ม่", "ดี"]),
        ("iPhone很差 👩‍👩‍👧", ["iPhone", "很", "差", "👩‍👩‍👧"]),
        (" a\tb\u00a0c\n", ["a", "b", "c"]),
        ("was tasty.<br /><BR>Cold", ["was", "tasty.", "Cold"]),
    ],
)
def test_split_text_returns_words_with_their_offsets(text, expected):
    document = split_text(text)
    assert list(document.words) == expected == [text[start:end] for start, end in document.offsets]


@pytest.mark.parametrize("text", ["这部 电影 一点 也 不 好看 。", "หนัง เรื่อง นี้ ไม่ สนุก", "很 好看", "电影 很差"])
def test_split_text_keeps_an_existing_segmentation(text):
    assert list(split_text(text).words) == text.split()


@pytest.mark.parametrize(
    "text",
    [
        "我觉得这个 iPhone 的屏幕真的很差 电池也完全不行啊",
        "东西不错 物流很快 下次再来",
        "หนังเรื่องนี้ไม่สนุกเลย นักแสดงเล่นได้แย่มาก ไม่แนะนำให้ไปดู",
    ],
)
def test_split_text_splits_clauses_that_spaces_separate(text):
    assert len(split_text(text).words) >= 4 * len(text.split())


@given(st.text("ab 很ก่ि\u0301\n.", min_size=1).filter(str.strip))
def test_split_text_covers_the_text_and_splits_no_grapheme(text):
    document = split_text(text)
    assert "".join(document.words) == "".join(text.split())
    for run in regex.finditer(r"\S+", text):
        grapheme_starts = {run.start() + grapheme.start() for grapheme in regex.finditer(r"\X", run[0])}
        assert {start for start, _ in document.offsets if run.start() <= start < run.end()} <= grapheme_starts


def test_split_text_by_sentence_and_glued_word():
    assert split_text("Dr. Li came. Was it good?\nYes", "sentence").words == ("Dr. Li came.", "Was it good?", "Yes")
    assert split_text("it 's odd , is n't it ?", "glued").words == ("it 's", "odd ,", "is", "n't", "it ?")


@pytest.mark.parametrize(
    ("text", "sentence_count"),
    [
        ("Dr. Li left.\nIt cost 3.5. Fine", 3),
        ("J. K. Moss ate tasty soup, etc. and left. See No. 4 on p. 12. It was cold.", 3),
        ("A line\nbroken in two.", 1),
        ("Soup was tasty.<br /><br />Cold bread", 2),
    ],
)
def test_split_text_finds_sentence_boundaries(text, sentence_count):
    assert len(split_text(text, "sentence").words) == sentence_count


@given(st.text('aB .!\n\r\t“”"(很。🔥', min_size=1).filter(str.strip))
def test_split_text_sentences_cover_the_text(text):
    assert "".join("".join(split_text(text, "sentence").words).split()) == "".join(text.split())


def test_explain_uses_a_custom_splitter():
    def find_spans(text):
        return [match.span() for match in regex.finditer(r"Cape Town|\S+", text)]

    model = load_toy_model(score_by_hash)
    (from_run,) = hexp.explain_many(model, ["Cape Town soup"], unit=find_spans)
    assert from_run.words == hexp.explain(model, "Cape Town soup", unit=find_spans).words == ("Cape Town", "soup")


@pytest.mark.parametrize(
    "splitter", [str.split, lambda text: [(0, 4), (2, 6)], lambda text: [(0, 99)], lambda text: []]
)
def test_split_text_rejects_invalid_custom_spans(splitter):
    with pytest.raises(hexp.InputError, match="`unit` must return"):
        split_text("Cape Town soup", splitter)


def test_split_text_numbers_a_pair_with_offsets_into_each_segment():
    document = split_text(("A dog", "No animal"))
    assert (document.text, document.boundary) == (hexp.Pair("A dog", "No animal"), 2)
    assert document.offsets == ((0, 1), (2, 5), (0, 2), (3, 9))


def test_split_text_locates_given_words():
    assert split_text("don't go", words=["do", "n't", "go"]).offsets == ((0, 2), (2, 5), (6, 8))
    assert split_text("this is good", words=["is", "good"]).offsets == ((5, 7), (8, 12))
    assert split_text(words=(["New York", "wins"], ["yes"])).text == ("New York wins", "yes")
    with pytest.raises(hexp.InputError, match="'stay'"):
        split_text("go", words=["stay"])


@pytest.mark.parametrize("text", ["", "  ", None, math.nan, ["a", "b"], ("a", ""), ("a", "b", "c"), b"a", "\ud83d"])
def test_explain_rejects_an_invalid_text(text):
    with pytest.raises(hexp.InputError):
        hexp.explain(load_toy_model(score_by_hash), text)


@pytest.mark.parametrize(
    ("text", "method", "message"),
    [
        ("word " * 5000, "he-loo", r"24,995,002 model calls.*100,000.*he-fast"),
        ("word " * 10_000_000, "he-fast", r"limit is 1,000,000.*model calls.*explain_many"),
    ],
    ids=["5,000 words", "50 MB"],
)
def test_explain_rejects_an_oversized_text_before_any_call(text, method, message):
    model = load_toy_model(score_by_hash)
    model.function.batches.clear()
    with pytest.raises(hexp.InputError, match=message):
        hexp.explain(model, text, method)
    assert not model.function.batches

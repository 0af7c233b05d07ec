"""The rows that each encoding builds, compared with rows that are built one token at a time."""

import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hexp
from hexp.models.encodings.base import ZERO_EMBEDDING_ID
from hexp.models.encodings.strings import RetokenizedEncoding, StringEncoding
from hexp.models.encodings.subwords import HypothesisEncoding, SubwordEncoding, WindowEncoding
from hexp.models.encodings.tokens import WordWindow
from hexp.models.encodings.vocabulary import VocabularyEncoding, build_vocabulary
from hexp.text import Pair, split_text


@pytest.fixture(scope="module")
def tokenizer(distilbert):
    return copy.deepcopy(distilbert.tokenizer)


@given(
    st.lists(
        st.tuples(st.sampled_from(["good", "unwatchably", "don't", "\u200b"]), st.booleans()), min_size=1, max_size=6
    ),
    st.sampled_from([("pad", None), ("del", None), ("zero", None), ("pad-hidden", None), ("pad", "unwatchable")]),
)
def test_build_masked_rows_replaces_all_tokens_of_each_dropped_word(tokenizer, words_and_flags, mode):
    mask, replacement = mode
    words, flags = zip(*words_and_flags)
    replacement_ids = {"pad": [tokenizer.pad_token_id], "zero": [ZERO_EMBEDDING_ID]}.get(mask, [])
    if replacement:
        replacement_ids = tokenizer.encode(replacement, add_special_tokens=False)
    encoded = SubwordEncoding(tokenizer, None).encode(split_text(" ".join(words)))
    dropped = np.array([flags, np.logical_not(flags)])
    for row, row_flags in zip(encoded.build_masked_rows(dropped, mask, replacement), dropped, strict=True):
        expected_ids = [tokenizer.cls_token_id]
        for word, is_dropped in zip(words, row_flags):
            word_ids = tokenizer.encode(word, add_special_tokens=False)
            expected_ids += replacement_ids if is_dropped and word_ids else word_ids
        assert row[0].tolist() == [*expected_ids, tokenizer.sep_token_id]
        assert row.dtype == np.int32
        if mask == "pad-hidden":
            assert (encoded.row[0, row[3]] == row[0]).all()


def test_build_masked_rows_removes_a_token_if_any_of_its_words_is_dropped(tokenizer):
    encoded = SubwordEncoding(tokenizer, None).encode(split_text("a goodbye", words=["a", "good", "bye"]))
    rows = encoded.build_masked_rows(np.eye(3, dtype=bool), "pad", None)
    assert [tokenizer.decode(row[0, 1:-1]) for row in rows] == ["[PAD] goodbye", "a [PAD]", "a [PAD]"]


@given(st.text("ab.A \n\x1c\xa0很", max_size=12), st.none() | st.integers(1, 3), st.sampled_from(["first", "last"]))
def test_vocabulary_rows_equal_the_rows_with_offsets(text, max_words, keep):
    window = WordWindow(max_words, keep)
    encoding = VocabularyEncoding(build_vocabulary([text], window, size=5), reads_pairs=False)
    encoding.window = window
    tokens = encoding.tokenize(encoding.apply_window(text))
    assert encoding.build_rows(text)[0].tolist() == tokens.to_row().tolist()
    assert len(tokens.spans) == len(tokens.ids)


def test_build_vocabulary_keeps_repeated_words_by_frequency():
    texts = ["Bad, bad plot. good", Pair("good GOOD!", "plot once")]
    assert build_vocabulary(texts, WordWindow(), size=9) == ["[PAD]", "[UNK]", "good", "bad", "plot"]
    assert build_vocabulary(texts, WordWindow(), size=3) == ["[PAD]", "[UNK]", "good"]


def test_is_truncated_is_true_from_one_token_past_the_limit(tokenizer):
    encodings = [
        SubwordEncoding(tokenizer, 8),
        RetokenizedEncoding(tokenizer, 8),
        HypothesisEncoding(SubwordEncoding(tokenizer, 11), ["bad", "very good"], 0, "single-label"),
    ]
    for encoding in encodings:
        assert [encoding.is_truncated("good " * count) for count in (6, 7)] == [False, True]
    assert not WindowEncoding(SubwordEncoding(tokenizer, 8), "mean", "single-label").is_truncated("good " * 50)


def test_subword_encoding_truncates_with_the_given_strategy(tokenizer):
    pair = Pair("good " * 3, "bad " * 9)
    expected_ids = tokenizer(*pair, truncation="only_second", max_length=8)["input_ids"]
    assert SubwordEncoding(tokenizer, 8, "only_second").build_rows(pair)[0][0].tolist() == expected_ids
    with pytest.raises(hexp.InputError, match="only_first"):
        SubwordEncoding(tokenizer, 8, "only_first").build_rows(pair)


def test_string_encoding_leaves_truncated_words_out_of_each_text_of_a_pair():
    encoding = StringEncoding(lambda pair: Pair(pair.first[:3], pair.second[:3]))
    encoded = encoding.encode(split_text(("a b c", "d e f")))
    assert encoded.seen.tolist() == [0, 1, 3, 4]
    assert encoded.build_masked_rows(np.eye(6, dtype=bool)[[0, 4]], "del", None) == [("b", "d e"), ("a b", "d")]
    assert encoded.build_reordered_rows(np.array([1, 0, 3, 2])) == [("b a", "e d")]
    assert encoding.is_truncated(Pair("a", "d e f"))
    assert not encoding.is_truncated(Pair("a", "d e"))


def test_deleting_a_word_keeps_the_tokens_of_line_breaks(minilm):
    encoded = minilm.encoding.encode(split_text("Hello\n\nand goodbye"))
    (row,) = encoded.build_masked_rows(np.array([[False, True, False]]), "del", None)
    assert minilm.tokenizer.decode(row[0].tolist(), skip_special_tokens=True) == "Hello\n\n goodbye"


@pytest.mark.parametrize("window", [WordWindow(), WordWindow(2, "last")])
def test_vocabulary_encoding_reads_a_line_break_tag_as_white_space(window):
    text = "very good<br /><br />film"
    encoding = VocabularyEncoding(build_vocabulary([text, "<brand>"], WordWindow(), 10), reads_pairs=False)
    encoding.window = window
    (expected,) = encoding.build_rows("very good film")
    assert np.array_equal(encoding.build_rows(text)[0], expected)
    assert np.array_equal(encoding.encode(split_text(text)).row, expected)


def test_vocabulary_with_parts_of_tags_keeps_its_tokens():
    encoding = VocabularyEncoding(["[PAD]", "[UNK]", "good<br", ">film"], reads_pairs=False)
    assert encoding.build_rows("good<br />film")[0][0].tolist() == [2, 3]


def test_explain_warns_if_only_part_of_the_last_sentence_is_read(tiny):
    module, tokenizer = tiny()
    tokenizer.model_max_length = 16
    model = hexp.load(module, tokenizer=tokenizer)
    text = "It was good. " + "We waited and " * 10 + "left."
    with pytest.warns(UserWarning, match="does not read all of the text"):
        hexp.explain(model, text, "loo", unit="sentence")
    with pytest.warns(UserWarning, match="does not read all of 1 of the 1 texts"):
        hexp.explain_many(model, [text], "loo", unit="sentence")


def test_windows_reject_a_replacement_that_exceeds_the_limit(tiny):
    module, tokenizer = tiny()
    tokenizer.model_max_length = 16
    model = hexp.load(module, tokenizer=tokenizer, windows="mean")
    with pytest.raises(hexp.InputError, match="replacement of one token"):
        hexp.explain(model, "the food was good " * 8, "loo", replacement="...")

import gzip
import json
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import hexp
from hexp.tabular import rows
from tests.tabular.csv_variants import CSV_VARIANTS, encode_csv
from tests.toys import load_toy_model, score_by_keywords

ROWS = [
    ["ref", "opinion", "gold"],
    ["007", "Café was fine, “really”; go", "positive"],
    ["008", 'He said "no"\nand left the room', "negative"],
    ["009", "N/A", "negative"],
]
SOUP = "the soup was cold"
STAFF = "lovely staff all round"
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, startrow=2, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "jsonl.xz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    """Return a function that writes a string or bytes to a file with the given suffix, and reads that."""
    directory = tmp_path_factory.mktemp("files")

    def write_and_read(suffix, content, **options):
        path = directory / f"texts.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return hexp.read_texts(path, **options)

    return write_and_read


def get_sorted_rows(result):
    return sorted(map(list, zip(result.ids, result.texts, result.labels)))


def generate_texts(alphabet, **options):
    return st.lists(st.text(alphabet, min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5, **options)


# Formats


@pytest.mark.filterwarnings("ignore:.*not Unicode")
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_read_texts_reads_every_csv_variant(read_content, variant):
    content = CSV_VARIANTS[variant](ROWS)
    assert get_sorted_rows(read_content("csv", content, label="gold", id="ref")) == ROWS[1:]
    assert sorted(read_content("csv", content).texts) == sorted(row[1] for row in ROWS[1:])


@pytest.mark.parametrize("suffix", WRITERS)
def test_read_texts_reads_every_format(tmp_path, suffix):
    path = tmp_path / f"texts.{suffix}"
    WRITERS[suffix](pd.DataFrame(ROWS[1:], columns=ROWS[0]), path)
    assert get_sorted_rows(hexp.read_texts(path, label="gold", id="ref")) == ROWS[1:]


@given(generate_texts("ab ,;'\"\né很=0"), st.sampled_from(list(WRITERS)))
def test_read_texts_round_trips_any_table(tmp_path_factory, texts, suffix):
    ids = [f"{index:03}" for index in range(len(texts))]
    frame = pd.DataFrame({"id": ids, "text": [f"x{text}" for text in texts], "gold": "yes"})
    path = tmp_path_factory.mktemp("files") / f"texts.{suffix}"
    WRITERS[suffix](frame, path)
    result = hexp.read_texts(path, label="gold", id="id")
    assert [result.ids, result.texts, result.labels] == frame.values.T.tolist()


# Delimited files


@given(generate_texts('ab ,;"\t\né'), st.sampled_from(",;\t"))
def test_read_texts_round_trips_any_delimiter(read_content, texts, delimiter):
    # Such a text reads equally well as two rows with stray quotation marks.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    assert read_content("csv", encode_csv([["id", "text"], *enumerate(texts)], delimiter=delimiter)).texts == texts


@given(
    st.lists(st.sampled_from(["well, ", "no; ", 'a "b" ', "end.\n", "word "]), min_size=1, max_size=6),
    st.sampled_from([30, 400, 30_000]),
    st.sampled_from(",;"),
)
def test_read_texts_round_trips_long_quoted_cells(read_content, pieces, repeat_count, delimiter):
    texts = [f"{'So, '.join(pieces) * repeat_count}{index}"[-150_000:].strip() for index in range(3)]
    table = [["review_text", "sentiment"], *zip(texts, ["pos", "neg", "pos"])]
    content = encode_csv(table, delimiter=delimiter)
    try:
        assert read_content("csv", content).texts == texts
    except hexp.InputError as error:
        # Unquoted cells with equally many of the other delimiter mislead the detector.
        assert '"' not in content.decode()
        assert "--delimiter" in str(error)
        assert read_content("csv", content, delimiter=delimiter).texts == texts


@given(generate_texts('ab1 ,;|"\n'), st.booleans())
def test_read_texts_round_trips_a_single_column(read_content, texts, is_quoted):
    if is_quoted:
        content = encode_csv([["text"], *([text] for text in texts)])
    else:
        texts = [f"x{text}".replace("\n", "") for text in texts]
        content = "\n".join(["text", *texts])
    try:
        assert read_content("csv", content).texts == texts
    except hexp.InputError as error:
        assert "--delimiter" in str(error)
        assert read_content("csv", content, delimiter="").texts == texts


@pytest.mark.parametrize("options", [{}, {"label": "sentiment"}])
def test_read_texts_does_not_take_commas_in_quoted_cells_for_one_column(read_content, options):
    texts = [f"Well, {'slow, dull, long, ' * 20}and {index} more." for index in range(200)]
    frame = pd.DataFrame({"review_text": texts, "sentiment": ["pos", "neg"] * 100})
    assert read_content("csv", frame.to_csv(index=False), **options).texts == texts


@pytest.mark.parametrize(
    ("suffix", "content", "texts", "row_numbers"),
    [
        ("txt", "one, two\n\nthree\n", ["one, two", "three"], [1, 3]),
        ("txt", 'Well, it was bad\n"Yes", it was good', ["Well, it was bad", '"Yes", it was good'], [1, 2]),
        ("csv", 'text\nfine, really\n"so, so"\n', ["fine, really", "so, so"], [2, 3]),
        (
            "csv",
            "text\ngood film here\nnice, really\na dull plot\nit costs 1,50\n",
            ["good film here", "nice, really", "a dull plot", "it costs 1,50"],
            [2, 3, 4, 5],
        ),
        ("csv", "feedback\nGood film, would watch\nBad, really\n", ["Good film, would watch", "Bad, really"], [2, 3]),
        ("csv", "The plot was slow.\nNot bad, at all.", ["The plot was slow.", "Not bad, at all."], [1, 2]),
        ("csv", "sep=;\nid;text\n1;a, b\n", ["a, b"], [3]),
        ("csv", "id,text\n1,it was\0 fine\n2,no\n", ["it was\0 fine", "no"], [2, 3]),
        ("csv", f"{SOUP},a\nSuperb,b\n{STAFF},a\n{SOUP},a", [SOUP, "Superb", STAFF, SOUP], [1, 2, 3, 4]),
        ("csv", "premise,hypothesis\na b,c\n", [("a b", "c")], [2]),
        ("csv", "id,text\n1,a\nid,text\n2,b\n", ["a", "b"], [2, 4]),
        ("tsv", 'sentence\tlabel\n"Wow" he said\t1\nit\'s 5" long\t0\n', ['"Wow" he said', "it's 5\" long"], [2, 3]),
        ("tsv", 'text\ty\n"great\t1\ndull\t0\n6 foot 2"\t1\n', ['"great', "dull", '6 foot 2"'], [2, 3, 4]),
        ("tsv", 'text\n"great\ndull\n6 foot 2"\n', ['"great', "dull", '6 foot 2"'], [2, 3, 4]),
        ("tsv", 'text\n"great, really\ndull\nfine\n', ['"great, really', "dull", "fine"], [2, 3, 4]),
        ("tsv", 'text\n"two\nlines"\n"a ""b"""\n', ["two\nlines", 'a "b"'], [2, 4]),
        # A bad row costs that row alone.
        ("csv", "id,text\n1,\n2,fine\n3,fine, really\n", ["", "fine", None], [2, 3, 4]),
        ("csv", 'id,text\n1,"open\n2,b\n3,"c, d"\n', [None, "b", "c, d"], [2, 3, 4]),
        ("csv", 'id,text\n1,"a" b\n2,"c\nd"\n3,"cut of', [None, "c\nd", None], [2, 3, 5]),
        ("csv", "id,text,label\n1,a,x\n2,unlabelled\n3,b,y\n4,cut of", ["a", "unlabelled", "b", None], [2, 3, 4, 5]),
        ("jsonl", '{"text": "a"}\n{broken\n{"text": null}\n{"text": ["b"]}', ["a", None, "", None], [1, 2, 3, 4]),
        ("jsonl", '{"text": "a\\ud83d"}\n{"text": "b"}\n', [None, "b"], [1, 2]),
    ],
)
def test_read_texts_returns_texts_and_row_numbers(read_content, suffix, content, texts, row_numbers):
    result = read_content(suffix, content)
    assert (result.texts, result.rows) == (texts, row_numbers)
    assert list(result.problems) == [index for index, text in enumerate(texts) if text is None]


@pytest.mark.parametrize(
    ("suffix", "content", "options", "header"),
    [
        ("csv", f",kind,remark\n0,review,{SOUP}\n1,email,{STAFF}", {}, 1),
        ("csv", f"id,feedback,via\n1,{SOUP},mail\n2,{STAFF},tweet", {}, 1),
        ("csv", f"feedback,,\n{SOUP},a,b\n{STAFF},c,d", {}, 1),
        ("csv", f"Export,March\nid,text\n1,{SOUP}\n2,{STAFF}", {}, 2),
        ("csv", f"Reviews\nid,text\n1,{SOUP}\n2,{STAFF}", {}, 2),
        ("csv", f"No.,Remark\n1,{SOUP}\n2,{STAFF}", {}, 1),
        ("csv", f"When,2024,What did you think of your meal?\n1/2/24,5,{SOUP}\n3/2/24,1,{STAFF}", {}, 1),
        ("csv", f"document,remark\n1,{SOUP}\n2,{STAFF}", {}, 1),
        ("csv", f"1,{SOUP}\n2,{STAFF}", {}, None),
        ("csv", f"{SOUP},good\n{STAFF},good", {}, None),
        ("csv", f"{SOUP}\n{STAFF}", {"header": False}, None),
        ("csv", f"a title\nany words at all\n{SOUP}\n{STAFF}", {"header": 2}, 2),
        ("csv", f"id:text\n1:{SOUP}\n2:{STAFF}", {"delimiter": ":"}, 1),
        ("txt", f"neg\t{SOUP}\npos\t{STAFF}", {"header": 0, "label": 1}, None),
        ("txt", f"1\t{SOUP}\n2\t{STAFF}", {}, None),
        ("txt", f"id\ttext\n1\t{SOUP}\n2\t{STAFF}", {}, 1),
        ("txt", f"id,text,label\n1,{SOUP},neg\n2,{STAFF},pos", {"label": "label"}, 1),
        ("txt", f"1,{SOUP}\n2,{STAFF}", {"delimiter": ","}, None),
        ("txt", f'{{"id": 1, "text": "{SOUP}"}}\n{{"id": 2, "text": "{STAFF}"}}', {}, 0),
        ("txt", f"__label__neg {SOUP}\n__label__pos {STAFF}", {"label": "label"}, 0),
    ],
)
def test_read_texts_finds_the_header_and_the_text_column(read_content, suffix, content, options, header):
    result = read_content(suffix, content.encode("utf-16"), **options)
    assert (result.texts, result.header) == ([SOUP, STAFF], header)
    assert result.labels == (["neg", "pos"] if "label" in options else None)
    assert "2 texts" in str(result)
    assert "utf-16" in str(result).lower()


@pytest.mark.parametrize("suffix", ["csv", "txt"])
def test_read_texts_reads_whole_lines_with_an_empty_delimiter(read_content, suffix):
    lines = ["1, it was slow, far too slow.", "2, not bad."]
    assert read_content(suffix, "\n".join(lines), delimiter="").texts == lines


@pytest.mark.parametrize(
    ("suffix", "content", "options", "message"),
    [
        ("csv", "title,story\nthe big day,it was a day\n", {}, "not clear which column.*'title', 'story'"),
        ("csv", f"review,note\npos,{SOUP}\nneg,{STAFF}", {}, "not clear which column.*`text`"),
        ("csv", "id,label\n1,pos\n2,neg", {}, "not clear which column.*`text`"),
        ("csv", "The plot was slow, far too slow.\nNot bad, at all.", {}, "far too slow.*delimiter=''"),
        ("csv", "Well, it was slow, far too slow.\nYes, it was good.\nNo, no, no, no.", {}, "delimiter=''"),
        ("txt", f"1,{SOUP},neg\n2,{STAFF},pos", {}, "delimiter=','"),
        ("csv", f"Superb\n{SOUP}\n{STAFF}", {}, "row 1 is a header.*Superb.*`header`"),
        ("csv", f"great review\n{SOUP}\n{STAFF}", {}, "row 1 is a header"),
        ("csv", f"My export\n1,{SOUP}\n2,{STAFF}", {}, "no clear header"),
        ("csv", f"Reviews\nNo.,Remark\n1,{SOUP}\n2,{STAFF}", {}, "row 1 is a header"),
        ("csv", f"Reviews\n1,{SOUP},neg\n2,{STAFF},pos", {}, "no clear header.*delimiter=','"),
        ("csv", f"n/a,it was not what I had hoped\n1,{SOUP}\n5,{STAFF}", {}, "row 1 is a header"),
        ("csv", f"Please describe your last visit,Mood\n{SOUP},ok\n{STAFF},ok", {}, "row 1 is a header"),
        ("csv", "id,text\n1,a\n", {"label": "gold"}, "no column 'gold'.*'id', 'text'"),
        ("csv", "text,text\na,b\n", {"text": "text"}, "several columns 'text'"),
        ("csv", "id,text\n1,a\n", {"header": 5}, "`header` is 5"),
        ("csv", "id,text\n1,a\n", {"delimiter": "::"}, "`delimiter` must be"),
        ("csv", "id,text\n1,a\n", {"text": ["a", "b", "c"]}, "`text` must be"),
        ("csv", "id,text\n1,a\n", {"encoding": "unknown"}, "not a text file in unknown"),
        ("csv", b"text\ncaf\xe9", {"encoding": "utf-8"}, "row 2.*wrong encoding"),
        ("csv", "id,text\n" + 'a","b\n' * 1000, {}, "too many quotation marks"),
        ("csv", "id,text\n", {}, "no rows"),
        ("csv", "", {}, "empty"),
        ("csv", b"PK\x03\x04\x14\x00\x00\x00\x08\x00" + bytes(range(256)), {}, "not a text file"),
        ("csv.gz", "id,text", {}, "cannot be opened"),
        ("json", '[\n{"text": "a"},\n{"text": "b"}\n', {}, "not valid JSON"),
        ("json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', {}, "'train', 'test'.*`sheet`"),
        ("json", '// A comment\n[\n {\n  "text": "a"\n }\n]', {}, "not valid JSON.*line 1"),
        ("csv", "id,date,remark\n", {}, "no rows"),
        ("json", "[1, 2]", {}, "JSON object"),
        ("xlsx", "id,text", {}, "not an xlsx"),
        ("parquet", "id,text", {}, "not a Parquet"),
        ("xls", "x", {}, "as xlsx or CSV"),
    ],
)
def test_read_texts_names_the_cause_of_an_error(read_content, suffix, content, options, message):
    with pytest.raises(hexp.InputError, match=rf"texts\.{suffix}: .*{message}|^{message}"):
        read_content(suffix, content, **options)


# Encodings


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("the ticket cost £5 and it was worth it", "cp1252"),
        ("it’s a café", "cp1252"),
        ("Obsługa była miła", "cp1250"),
        ("Obsługa była miła, jedzenie świetne, polecam każdemu", "iso-8859-2"),
        ("да, очень", "cp1251"),
        ("Очень хороший фильм, мне понравилось", "koi8-r"),
        ("イマイチでした", "cp932"),
        ("とても良い映画でした", "euc-jp"),
    ],
)
def test_read_texts_detects_and_reports_a_legacy_encoding(read_content, text, encoding):
    with pytest.warns(UserWarning, match=f"not Unicode.*{text[:3]}"):
        assert read_content("csv", f"text\n{text}".encode(encoding)).texts == [text]


def test_read_texts_rejects_an_ambiguous_encoding(read_content):
    content = "id,text\n1,el niño\n".encode("cp1252")
    with pytest.raises(hexp.InputError, match=r"ambiguous.*el niño' in cp1252.*`encoding`"):
        read_content("csv", content)
    assert read_content("csv", content, encoding="cp1252").texts == ["el niño"]


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman"])
@pytest.mark.parametrize(
    "text", ["it’s a good film, but the ending isn’t", "I don’t know — it’s fine", "a café for £5"]
)
@pytest.mark.filterwarnings("ignore:.*not Unicode")
def test_read_texts_never_garbles_english_in_a_legacy_encoding(read_content, text, encoding):
    content = ("text\n" + f'"{text}"\n' * 20).encode(encoding)
    try:
        assert read_content("csv", content).texts == [text] * 20
    except hexp.InputError as error:
        assert "`encoding`" in str(error)


@pytest.mark.parametrize("texts", [["très bon café"] * 400, ["it’s fine", *["the film was very good"] * 399]])
def test_read_texts_rejects_mixed_encodings(read_content, texts):
    content = encode_csv([["id", "text"], *enumerate(texts)]) + "400,café\r\n".encode("cp1252")
    with pytest.raises(hexp.InputError, match=r"mixes UTF-8.*line 402"):
        read_content("csv", content)
    result = read_content("csv", content, encoding="utf-8")
    assert (result.texts, list(result.problems)) == ([*texts, None], [400])


# JSON

RECORDS = [{"text": SOUP, "label": "neg"}, {"text": STAFF, "label": "pos"}]
LABEL_STUDIO_TASKS = [
    {"id": 1, "file_upload": "my list of reviews.csv", "annotations": [{"result": []}], "data": record}
    for record in RECORDS
]


@pytest.mark.parametrize(
    "document",
    [
        {"description": "what the guests said about us", "data": RECORDS},
        {"message": "all is well here", "result": {"items": RECORDS}},
        {"description": "what the guests said about us", "data": [SOUP, STAFF]},
        {"text": [SOUP, STAFF], "label": ["neg", "pos"]},
        LABEL_STUDIO_TASKS,
        [SOUP, STAFF],
    ],
)
def test_read_texts_finds_the_texts_in_nested_json(read_content, document):
    assert read_content("json", json.dumps(document, indent=1)).texts == [SOUP, STAFF]


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
@pytest.mark.parametrize("index", [[0, 1], ["first", "second"]])
def test_read_texts_reads_every_pandas_json_orientation(read_content, orient, index):
    result = read_content("json", pd.DataFrame(RECORDS, index=index).to_json(orient=orient), label="label")
    assert (result.texts, result.labels) == ([SOUP, STAFF], ["neg", "pos"])


@given(generate_texts('ab "\n{é'), st.lists(st.sampled_from(["data", "item", "x y"]), max_size=4), st.booleans())
def test_read_texts_round_trips_a_nested_key(read_content, texts, parents, is_json_lines):
    records = [{"text": text} for text in texts]
    for parent in reversed(parents):
        records = [{"note": "some other words go here", parent: record} for record in records]
    arguments = ("jsonl", "\n".join(map(json.dumps, records))) if is_json_lines else ("json", json.dumps(records))
    assert read_content(*arguments, text=".".join([*parents, "text"])).texts == texts


def test_read_texts_selects_a_json_table_and_keeps_label_lists(read_content):
    document = {"train": RECORDS, "test": [{"text": "a", "tags": ["x", "y"]}, {"text": "b", "tags": []}]}
    result = read_content("json", json.dumps(document), sheet="test", label="tags")
    assert (result.texts, result.labels) == (["a", "b"], [["x", "y"], []])


# Workbooks


def save_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for title, cells in sheets.items():
        worksheet = workbook.create_sheet(title)
        for address, value in cells.items():
            worksheet[address] = value
    workbook.save(path)


def test_read_texts_lists_formulas_and_error_cells_as_problems(tmp_path):
    cells = {"A1": "text", "A2": "good_x000D_\nfilm", "A3": '=A2&" indeed"', "A4": "#NAME?", "XFD1": "x"}
    save_workbook(tmp_path / "texts.xlsx", {"data": cells})
    result = hexp.read_texts(tmp_path / "texts.xlsx")
    assert result.texts == ["good\r\nfilm", None, None]
    assert "formula =A2" in result.problems[1]
    assert "#NAME?" in result.problems[2]


def test_read_texts_selects_the_only_sheet_with_a_table(tmp_path):
    path = tmp_path / "texts.xlsx"
    notes = {"A1": "These were collected in May.", "A2": "Ask before you share them."}
    save_workbook(path, {"notes": notes, "data": {"A1": "text", "A2": SOUP}})
    assert hexp.read_texts(path).texts == [SOUP]
    assert hexp.read_texts(path, sheet="notes").texts == list(notes.values())
    with pytest.raises(hexp.InputError, match=r"sheet 'other'.*notes, data"):
        hexp.read_texts(path, sheet="other")
    save_workbook(path, {"notes": notes, "data": {"A1": "title", "B1": "story", "A2": SOUP, "B2": STAFF}})
    with pytest.raises(hexp.InputError, match=r"'notes', 'data'.*`sheet`"):
        hexp.read_texts(path)


def test_read_texts_does_not_prefer_a_small_sheet_to_an_ambiguous_table(tmp_path):
    legend = {"A1": "label", "B1": "meaning", "A2": "pos", "B2": "the guest was pleased"}
    data = {"A1": "title", "B1": "story", "A2": SOUP, "B2": STAFF, "A3": STAFF, "B3": SOUP}
    save_workbook(tmp_path / "texts.xlsx", {"legend": legend, "data": data})
    with pytest.raises(hexp.InputError, match="`sheet`"):
        hexp.read_texts(tmp_path / "texts.xlsx")


def test_read_texts_rejects_a_damaged_workbook(tmp_path):
    save_workbook(tmp_path / "intact.xlsx", {"data": {"A1": "text", "A2": SOUP}})
    with zipfile.ZipFile(tmp_path / "intact.xlsx") as intact, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as truncated:
        for name in intact.namelist():
            truncated.writestr(name, intact.read(name)[: -60 if "sheet2" in name else None])
    with pytest.raises(hexp.InputError, match="damaged"):
        hexp.read_texts(tmp_path / "cut.xlsx")


# Parquet


def test_read_texts_returns_class_label_names(tmp_path):
    import datasets

    class_label = datasets.ClassLabel(names=["yes", "no"])
    features = {"text": datasets.Value("string"), "label": class_label, "tags": datasets.Sequence(class_label)}
    columns = {"text": ["good", "bad", "so-so"], "label": [0, 1, -1], "tags": [[0, 1], [], [1]]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet(tmp_path / "texts.parquet")
    result = hexp.read_texts(tmp_path / "texts.parquet", label="label")
    assert result.labels == ["yes", "no", None]
    assert hexp.read_texts(tmp_path / "texts.parquet", label="tags").labels == [["yes", "no"], [], ["no"]]
    # The model's columns are in the opposite order, so the integers would be matched wrongly.
    run = hexp.explain_many(load_toy_model(score_by_keywords), result.texts, "loo", labels=result.labels)
    assert [explanation.gold for explanation in run] == ["yes", "no", None]


# Limits


def test_read_texts_rejects_a_large_file_without_reading_it(tmp_path):
    with (tmp_path / "texts.csv").open("wb") as file:
        file.truncate(4 * 10**9)
    with pytest.raises(hexp.InputError, match=r"4,000 MB.*the limit is 200 MB"):
        hexp.read_texts(tmp_path / "texts.csv")


@pytest.mark.parametrize("line_end", [b"\r", b"\n", b"\r\n"])
def test_read_texts_rejects_too_many_rows(read_content, line_end):
    with pytest.raises(hexp.InputError, match=r"5,000,001 rows.*the limit"):
        read_content("csv", (b"a" + line_end) * 5_000_001)


def test_read_texts_applies_the_limit_to_decompressed_content(read_content, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 10**6)
    with pytest.raises(hexp.InputError, match="the limit is 1 MB"):
        read_content("csv.gz", gzip.compress(b"a" * 10**7))


@pytest.mark.parametrize("store_schema", [False, True])
def test_read_texts_applies_the_limit_to_dictionary_encoded_parquet(tmp_path, store_schema):
    one_gigabyte = pa.DictionaryArray.from_arrays([0] * 100_000, ["word " * 2000])
    pyarrow.parquet.write_table(pa.table({"text": one_gigabyte}), tmp_path / "texts.parquet", store_schema=store_schema)
    with pytest.raises(hexp.InputError, match="the limit is 200 MB"):
        hexp.read_texts(tmp_path / "texts.parquet")


def test_read_texts_keeps_only_the_requested_columns_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 2 * 10**6)  # A read reserves this many bytes, without using them.
    path = tmp_path / "texts.csv"
    path.write_bytes(
        encode_csv([["text", *(f"c{index}" for index in range(40))], *[[SOUP, *range(100, 140)]] * 10_000])
    )
    hexp.read_texts(path)  # This loads the detectors' models, which must not be measured.
    tracemalloc.start()
    try:
        hexp.read_texts(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 7 * path.stat().st_size  # Every cell as a string would take 13 times the file's size.


@pytest.mark.parametrize("closing_row", [1, 2, 3])
def test_read_texts_takes_stray_quotation_marks_in_different_columns_literally(read_content, closing_row):
    table = [[str(number), "Title", f"{SOUP} {number}", "neg"] for number in range(5)]
    table[0].append("")  # A trailing tab.
    table[1][1] = '"Meh'
    table[closing_row][2] += '"'
    content = "".join("\t".join(row) + "\n" for row in [["id", "title", "text", "label"], *table])
    result = read_content("tsv", content, label="label")
    assert (result.texts, result.labels) == ([row[2] for row in table], ["neg"] * 5)


def test_read_texts_gives_every_fasttext_row_a_list_if_any_has_several_labels(read_content):
    result = read_content("txt", f"__label__a {SOUP}\n__label__a __label__b {STAFF}", label="label")
    assert result.labels == [["a"], ["a", "b"]]

"""Explanations as positions and scores without their text, and joining them to the text again."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hexp.errors import InputError, warn_user
from hexp.experiments.datasets import load_data
from hexp.experiments.result_files import TABLE_SUFFIX, Record, read_result_file, read_table_header
from hexp.experiments.result_store import Results, committed_folder, get_committed_store
from hexp.experiments.specs import SettingLabels
from hexp.explanation import Explanation, Positions
from hexp.runs.run_directory import Run
from hexp.storage import compute_hash
from hexp.text import Text, split_text

TREE_COLUMNS = ["split", "example", "word_scores", "group_positions", "group_scores"]
COMPARISON_COLUMNS = [
    "example",
    "word_count",
    "first_merge_agrees",
    "best_word_score",
    "published_best_word_score",
    "best_group_score",
    "published_best_group_score",
]

_MANTISSA_BITS = (10, 13, 16, 24)
"""Scores are rounded to the first of these that keeps distinct scores distinct, and so preserves their ranking."""
_DETAIL_DIGITS = 4

_TEXT_FIELDS = ("text", "words", "offsets", "boundary", "id")
_RECORD_FIELDS = ("probability", "calls")


def load_explanations(data: str, method: str, model: str | None = None, *, results: Results | None = None) -> Run:
    """Load the stored explanations of an experiment's evaluated texts. No model is needed.

    Args:
        data: The data set, such as ``sst2`` or ``mnli``. Its texts come from ``HEXP_DATA`` or the hub.
        method: A method key of the experiments, such as ``he-loo`` or ``he-lime (paper)``.
        model: A model key such as ``bert-base``, or a setting key. By default the public checkpoint, if the data
            set has one.
        results: The results of `reproduce`. By default the committed ones.

    Returns:
        A run, in the order of the sample. Scores keep their ranking, and at least three significant digits.

    Raises:
        InputError: If no such explanations are stored, or the data set is unavailable.
    """
    paths = _get_paths(results)
    records = _read_records(paths, data, method, model)
    if not records:
        raise InputError(
            f"No explanations are stored for data={data!r}, method={method!r}, model={model!r}. "
            f"{_describe_alternatives(paths, data)}"
        )
    splits = {record["split"] for record in records}
    text_by_key = {compute_hash(text): text for split in splits for text in load_data(data, split).texts}
    explanations = [
        decode_explanation(record, text_by_key[record["example"]])
        for record in records
        if record["example"] in text_by_key
    ]
    if missing_count := len(records) - len(explanations):
        message = f"This copy of {data} lacks {missing_count} of the {len(records)} explained texts."
        if not explanations:
            raise InputError(f"{message} Set HEXP_DATA to the copy that the results were computed on.")
        warn_user(f"{message} Their explanations are omitted.")
    return Run(explanations, {"method": method, "model": explanations[0].model})


def read_trees(data: str, method: str, model: str | None = None, results: Results | None = None) -> pd.DataFrame:
    """Read stored explanations without their texts, as `TREE_COLUMNS`. The arguments are `load_explanations`'s."""
    rows = []
    for record in _read_records(_get_paths(results), data, method, model):
        stored = record["explanation"]
        group_positions = get_node_positions(stored)[len(stored["word_scores"]) :]
        rows.append({**record, **stored, "group_positions": group_positions})
    return pd.DataFrame(rows, columns=TREE_COLUMNS)


def read_published_trees(data: str) -> pd.DataFrame:
    """Read the HE-LOO trees of Ju et al.'s own BERT-base, as `TREE_COLUMNS`. Their scores are accurate to 0.01."""
    path = committed_folder().parent / "published" / f"ju2023-trees-{data}.parquet"
    return pd.read_parquet(path, columns=TREE_COLUMNS) if path.exists() else pd.DataFrame(columns=TREE_COLUMNS)


def compare_with_published_trees(data: str, model: str | None = None, results: Results | None = None) -> pd.DataFrame:
    """Compare our HE-LOO trees with the authors': a row of `COMPARISON_COLUMNS` for each text that both have.

    A text is omitted if it has one word, or if the authors split it into another number of words. The best group is
    the best of those that do not cover the whole text.
    """
    published_by_example = {tree["example"]: tree for tree in read_published_trees(data).to_dict("records")}
    rows = []
    for tree in read_trees(data, "he-loo", model, results).to_dict("records"):
        published = published_by_example.get(tree["example"])
        word_count = len(tree["word_scores"])
        if published is not None and len(published["word_scores"]) == word_count > 1:
            rows.append(
                {
                    "example": tree["example"],
                    "word_count": word_count,
                    "first_merge_agrees": list(published["group_positions"][0]) == tree["group_positions"][0],
                    "best_word_score": max(tree["word_scores"]),
                    "published_best_word_score": max(published["word_scores"]),
                    "best_group_score": max(tree["group_scores"][:-1], default=np.nan),
                    "published_best_group_score": max(published["group_scores"][:-1], default=np.nan),
                }
            )
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS)


def _get_paths(results: Results | None) -> list[Path]:
    paths = get_committed_store().list_paths() if results is None else results.paths
    return [path for path in paths if path.suffix == TABLE_SUFFIX and path.exists()]


def _list_stored_methods(header: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(entry["method"] for entry in header["methods"] if entry.get("has_explanations")))


def _read_records(paths: Sequence[Path], data: str, method: str, model: str | None) -> list[Record]:
    """Read the first matching setting's records of the method's latest version and first seed."""
    candidates = []
    for path in paths:
        header = read_table_header(path)
        labels = SettingLabels(*(header[name] for name in SettingLabels._fields))
        if (
            labels.data == data
            and model in (None, labels.network, labels.key)
            and method in _list_stored_methods(header)
        ):
            is_trained = header["provenance"].get("training_data") is not None
            candidates.append((is_trained, path))
    result_file = read_result_file(min(candidates)[1], explanations=True) if candidates else None
    if result_file is None:
        return []
    records = [record for record in result_file.records if record["method"] == method and "explanation" in record]
    latest = max(((record["method_version"], -record["seed"]) for record in records), default=None)
    return [record for record in records if (record["method_version"], -record["seed"]) == latest]


def _describe_alternatives(paths: Sequence[Path], data: str) -> str:
    headers = [header for header in map(read_table_header, paths) if _list_stored_methods(header)]
    matching = [header for header in headers if header["data"] == data]
    if not matching:
        return f"The data sets with explanations are {sorted({header['data'] for header in headers})}."
    models = sorted({header["network"] for header in matching})
    methods = sorted({method for header in matching for method in _list_stored_methods(header)})
    return f"For {data}, the models are {models} and the methods are {methods}."


def encode_explanation(explanation: Explanation) -> dict[str, Any]:
    """Convert an explanation to the ``explanation`` column of a result file.

    Nodes are numbered with the words first and then the groups, and a group is stored as the indices of its
    children. Every field without a column of its own goes to the JSON string ``details``.
    """
    details = explanation.to_dict()
    for name in (*_TEXT_FIELDS, *_RECORD_FIELDS, "word_scores", "groups", "fits"):
        del details[name]
    if explanation.word_effects is None and explanation.reasons:
        del details["reasons"]  # They follow from the scores.

    groups = explanation.groups
    word_count = len(explanation.words)
    index_by_positions: dict[Positions, int] = {(index,): index for index in range(word_count)}
    index_by_positions |= {group.positions: word_count + index for index, group in enumerate(groups)}
    group_children = [
        [index_by_positions[child] for child in group.children] or list(group.positions) for group in groups
    ]
    details["childless_groups"] = [index for index, group in enumerate(groups) if not group.children] or None
    details["unresolved_groups"] = [index for index, group in enumerate(groups) if not group.resolved] or None
    details["group_labels"] = [group.label for group in groups] if any(group.label for group in groups) else None

    node_scores = _round_scores([*explanation.word_scores, *(group.score for group in groups)])
    details = {name: _round_floats(value) for name, value in details.items() if value is not None}
    return {
        "word_scores": node_scores[:word_count],
        "group_children": group_children,
        "group_scores": node_scores[word_count:],
        "group_interactions": _round_scores([group.interaction for group in groups], _MANTISSA_BITS[:1]),
        "level_scores": [_round_scores(level.scores) for level in explanation.fits],
        "details": json.dumps(details, separators=(",", ":")),
    }


def decode_explanation(record: Mapping[str, Any], text: Text) -> Explanation:
    """Rebuild the explanation in a result file's `record`, given the text that it explains."""
    stored = record["explanation"]
    details = json.loads(stored["details"])
    document = split_text(text, details["settings"]["unit"])
    word_count = len(stored["word_scores"])
    node_positions = get_node_positions(stored)
    group_labels = details.get("group_labels")
    groups = [
        {
            "positions": node_positions[word_count + index],
            "score": stored["group_scores"][index],
            "children": [] if index in details.get("childless_groups", ()) else [node_positions[i] for i in children],
            "interaction": stored["group_interactions"][index],
            "label": group_labels[index] if group_labels else None,
            "resolved": index not in details.get("unresolved_groups", ()),
        }
        for index, children in enumerate(stored["group_children"])
    ]
    return Explanation.from_dict(
        {
            **details,
            **vars(document),
            **{name: record[name] for name in _RECORD_FIELDS},
            "id": record["example"],
            "word_scores": stored["word_scores"],
            "groups": groups,
            "fits": [
                {"groups": _get_partition(stored, node_positions, len(scores)), "scores": scores}
                for scores in stored["level_scores"]
            ],
        }
    )


def get_node_positions(stored: Mapping[str, Any]) -> list[list[int]]:
    """Return the word positions of each node of a stored explanation: the words, and then the groups."""
    node_positions = [[index] for index in range(len(stored["word_scores"]))]
    for children in stored["group_children"]:
        node_positions.append(sorted(position for child in children for position in node_positions[child]))
    return node_positions


def _get_partition(stored: Mapping[str, Any], node_positions: list[list[int]], size: int) -> list[list[int]]:
    """Apply the stored merges to the scored words until `size` groups remain."""
    nodes = {index for index, score in enumerate(stored["word_scores"]) if score is not None}
    for index, children in enumerate(stored["group_children"], start=len(stored["word_scores"])):
        if len(nodes) <= size:
            break
        nodes = nodes.difference(children) | {index}
    return sorted(node_positions[index] for index in nodes)


def _round_scores(scores: Sequence[float | None], mantissa_bits: Sequence[int] = _MANTISSA_BITS) -> list[float | None]:
    """Zero the low bits of each score, which halves its compressed size. NaN becomes None."""
    values = np.array(scores, dtype=float)
    mantissas, exponents = np.frexp(values)
    for bits in mantissa_bits:
        rounded = np.ldexp(np.round(np.ldexp(mantissas, bits)), exponents - bits)
        if len(np.unique(rounded)) == len(np.unique(values)):
            break
    return [None if np.isnan(value) else value for value in rounded.tolist()]


def _round_floats(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.{_DETAIL_DIGITS}g}")
    if isinstance(value, list):
        return [_round_floats(item) for item in value]
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    return value

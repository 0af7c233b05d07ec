"""`hexp.sheets.export`: the layout of a blind study, in which each rater sees one method's span of each text."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

import numpy as np

from hexp.errors import InputError, check_choice, check_integer, warn_user
from hexp.explanation import Explanation, Group
from hexp.runs.sources import RunSource, group_by_method
from hexp.sheets.sheet_files import FILE_FORMATS, ID_LENGTH, ID_LETTERS, NOT_APPLICABLE, SheetItem, write_sheet
from hexp.storage import compute_hash, read_json, write_json
from hexp.tabular.rows import normalize_name
from hexp.text import to_list

FORMAT = "hexp-study"
VERSION = 1
KEY_FILENAME = "key.json"
MAX_LENGTH_RATIO = 2
"""If one method's spans are this many times as long as another's on average, raters can tell the methods apart."""


class Span(TypedDict):
    """One method's span of one text, as stored in the key. ``text`` is a hash, and ``source`` is the text's id."""

    text: str
    source: str | int | None
    method: str
    predicted: str
    phrase: str
    words: int


def read_key(directory: Path) -> dict[str, Any]:
    """Read the key of the study in `directory`. Raises `InputError` if it is missing or invalid."""
    return read_json(directory / KEY_FILENAME, FORMAT, VERSION)


def _group_by_text(runs: Mapping[str, Sequence[Explanation]]) -> dict[str, dict[str, Explanation]]:
    """Return each method's explanation by the hash of its text, in the order of the hashes."""
    by_text: dict[str, dict[str, Explanation]] = {}
    for method, explanations in runs.items():
        for explanation in explanations:
            if explanation.target != explanation.predicted:
                raise InputError(
                    f"Raters infer the predicted class, {explanation.predicted!r}, but {method} explains "
                    f"{explanation.target!r} for {explanation.text!r:.60}. Explain the texts without `target`."
                )
            by_text.setdefault(compute_hash(explanation.text), {})[method] = explanation
    for by_method in by_text.values():
        if missing := runs.keys() - by_method.keys():
            text = next(iter(by_method.values())).text
            raise InputError(f"{min(missing)} has no explanation of {text!r:.60}. Methods must share their texts.")
    return dict(sorted(by_text.items()))


def _select_groups(explanations: Sequence[Explanation], min_words: int, match_lengths: bool) -> list[Group]:
    """Return each explanation's best group short of the whole text, or an empty list if one of them has none."""
    groups = [explanation.strongest(min_words, len(explanation.seen) - 1) for explanation in explanations]
    if match_lengths and all(groups):
        # Among the lengths that every tree has, take the nearest to the shortest of the methods' own choices.
        target_length = min(len(group.positions) for group in groups if group)
        available_lengths = [
            {
                len(node.positions)
                for node in explanation.nodes
                if min_words <= len(node.positions) < len(explanation.seen)
            }
            for explanation in explanations
        ]
        shared_lengths = sorted(set.intersection(*available_lengths))
        if not shared_lengths:
            return []
        length = min(shared_lengths, key=lambda length: abs(length - target_length))
        groups = [explanation.strongest(length, length) for explanation in explanations]
    return [group for group in groups if group] if all(groups) else []


def _select_spans(runs: Mapping[str, Sequence[Explanation]], min_words: int, match_lengths: bool) -> list[list[Span]]:
    """Return every method's span for each text. A text for which one method has none is left out for all."""
    by_text = _group_by_text(runs)
    spans_by_text = []
    for text_hash, by_method in by_text.items():
        groups = _select_groups(list(by_method.values()), min_words, match_lengths)
        spans = [
            Span(
                text=text_hash,
                source=explanation.id,
                method=method,
                predicted=explanation.predicted,
                phrase=explanation.phrase(group.positions),
                words=len(group.positions),
            )
            for (method, explanation), group in zip(by_method.items(), groups)
        ]
        if spans:
            spans_by_text.append(spans)
    requirement = f"a span of {min_words} words or more, short of the whole text, under every method"
    if match_lengths:
        requirement += " and of one length"
    if not spans_by_text:
        raise InputError(f"No text has {requirement}. A method that scores only single words needs min_words=1.")
    if len(spans_by_text) < len(by_text):
        warn_user(f"{len(by_text) - len(spans_by_text)} of {len(by_text)} texts lack {requirement}, and are left out.")
    return spans_by_text


def _warn_if_lengths_differ(spans_by_text: Sequence[Sequence[Span]]) -> None:
    lengths = {spans[0]["method"]: fmean(span["words"] for span in spans) for spans in zip(*spans_by_text)}
    if max(lengths.values()) > MAX_LENGTH_RATIO * min(lengths.values()):
        listing = ", ".join(f"{method}: {length:.1f}" for method, length in lengths.items())
        warn_user(
            f"The methods' spans differ in mean word count ({listing}), so raters can tell them apart, and coherence "
            "favours the longer ones. Pass match_lengths=True."
        )


def _resolve_labels(
    labels: Sequence[str] | None, runs: Mapping[str, Sequence[Explanation]], spans_by_text: Sequence[Sequence[Span]]
) -> list[str]:
    """Return the validated answers to offer besides N/A."""
    if labels is None:
        explanations = (explanation for run in runs.values() for explanation in run)
        labels = sorted({name for item in explanations for name in (item.predicted, item.target, item.gold) if name})
    labels = [str(label) for label in to_list(labels, "labels")]
    if len(labels) < 2 or not {span["predicted"] for spans in spans_by_text for span in spans} <= set(labels):
        raise InputError(
            f"`labels` must have two classes or more, and every predicted one, got {labels}. Pass labels=model.labels."
        )
    if len(set(map(normalize_name, [*labels, NOT_APPLICABLE]))) <= len(labels):
        raise InputError(f"`labels` must differ from each other and from N/A by more than case, got {labels}.")
    return labels


def _assign_spans(
    spans_by_text: Sequence[Sequence[Span]], raters: Sequence[str], seed: int
) -> dict[str, dict[str, Any]]:
    """Return the key's items by id, in the order in which each rater sees them. The methods rotate over the raters."""
    # The spans are part of the seed, so that a sheet from another study has unknown ids.
    rng = np.random.default_rng([seed, int(compute_hash(spans_by_text), 16)])
    rotations = rng.permutation(len(spans_by_text)).tolist()
    items: dict[str, dict[str, Any]] = {}
    for rater_index, rater in enumerate(raters):
        for text_index in rng.permutation(len(spans_by_text)).tolist():
            spans = spans_by_text[text_index]
            while (item_id := "".join(rng.choice(list(ID_LETTERS), ID_LENGTH))) in items:
                continue
            items[item_id] = {"rater": rater, **spans[(rotations[text_index] + rater_index) % len(spans)]}
    return items


def _write_study(key_path: Path, key: Mapping[str, Any], sheet_paths: Sequence[Path]) -> None:
    """Write the sheets and the key. After a failure none of them exists, since any one would block a retry."""
    try:
        for path in sheet_paths:
            items = [
                SheetItem(item_id, item["phrase"])
                for item_id, item in key["items"].items()
                if item["rater"] == path.stem
            ]
            write_sheet(path, items, key["labels"])
        write_json(key_path, key)
    except BaseException:
        for path in sheet_paths:
            path.unlink(missing_ok=True)
        raise


def export(
    explanations: RunSource,
    folder: str | os.PathLike[str],
    raters: int = 16,
    *,
    labels: Sequence[str] | None = None,
    min_words: int = 2,
    match_lengths: bool = False,
    format: str = "xlsx",
    seed: int = 0,
) -> list[Path]:
    """Write a blind sheet for each rater, and ``key.json``, which raters must not see.

    Every rater sees every text once, through one method's most important span. The methods rotate, so that each text
    and each rater is divided evenly among them.

    Args:
        explanations: Explanations of the same texts by one or more methods: a list, several runs, or a dict by name.
        folder: The output directory. Nothing in it is overwritten.
        raters: The number of sheets.
        labels: The answers to offer besides N/A. By default, the classes that the explanations mention.
        min_words: The minimum length of a span.
        match_lengths: Give all methods' spans of a text the same word count, so that length does not reveal the
            method. Each method then shows its best span of that length. Babiker et al. do not match lengths.
        format: ``xlsx`` or ``csv``.
        seed: Determines the ids and each rater's order.

    Returns:
        The paths of the sheets.

    Raises:
        InputError: An argument is invalid, the methods have different texts, or `folder` already has a study.
        OSError: A file could not be written. The files of this call are then removed.
    """
    check_integer("raters", raters)
    check_integer("min_words", min_words)
    check_integer("seed", seed, minimum=0)
    check_choice("format", format, FILE_FORMATS)
    runs = group_by_method(explanations)
    if raters < len(runs):
        raise InputError(f"No rater sees a text twice, so {len(runs)} methods need {len(runs)} raters, got {raters}.")
    directory = Path(folder).expanduser()
    if existing := sorted([*directory.glob("rater-*"), *directory.glob(KEY_FILENAME)]):
        raise InputError(f"{existing[0]} exists, and an export never overwrites a study. Pass a different `folder`.")
    spans_by_text = _select_spans(runs, min_words, match_lengths)
    _warn_if_lengths_differ(spans_by_text)
    sheet_paths = [directory / f"rater-{number:02d}.{format}" for number in range(1, raters + 1)]
    key = {
        "format": FORMAT,
        "version": VERSION,
        "labels": _resolve_labels(labels, runs, spans_by_text),
        "methods": list(runs),
        "min_words": min_words,
        "seed": seed,
        "simulated": False,
        "items": _assign_spans(spans_by_text, [path.stem for path in sheet_paths], seed),
    }
    _write_study(directory / KEY_FILENAME, key, sheet_paths)
    return sheet_paths

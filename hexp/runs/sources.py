"""The forms in which tables, views and sheets accept explanations, and the matching of rows between two runs."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.runs.records import PredictionRecord
from hexp.runs.run_directory import HEADER_FILENAME, PathArgument, Run, find_run_directories, read

type RunSource = Explanation | PathArgument | Iterable[RunSource] | Mapping[str, RunSource]
"""An explanation, a run or its directory, or a list or dict of those."""

_AMBIGUOUS_ID = re.compile(r"[-\d.\s]*|nan|None|<NA>")


def group_by_method(source: RunSource) -> dict[str, Sequence[Explanation]]:
    """Convert any accepted form of explanations into runs by display name.

    Args:
        source: The explanations. A directory may have a subdirectory for each method.

    Returns:
        The runs, named by the dict's keys or else by method, with the model added where that tells two apart. A run
        is empty only if it has `unexplained` rows.

    Raises:
        InputError: `source` holds something else, or nothing.
    """
    if isinstance(source, str | os.PathLike):
        directory = Path(source).expanduser()
        if not (directory / HEADER_FILENAME).exists() and (subdirectories := find_run_directories(directory)):
            source = {path.name: path for path in subdirectories}
    if isinstance(source, Mapping):
        runs = {str(name): _to_sequence(value) for name, value in source.items()}
    else:
        runs = _name_runs(_split_into_runs(source))
    runs = {name: run for name, run in runs.items() if run or get_unexplained(run)}
    if not runs:
        raise InputError("There are no explanations.")
    return runs


def load_single_run(source: RunSource) -> Sequence[Explanation]:
    """Return the only run in `source`, or raise `InputError` if there are several."""
    runs = group_by_method(source)
    if len(runs) > 1:
        raise InputError(f"Expected one method's explanations, got several: {'; '.join(runs)}. Pass one of them.")
    return runs.popitem()[1]


def get_unexplained(run: Sequence[Explanation]) -> list[PredictionRecord]:
    """Return the rows that ``only="errors"`` predicted but did not explain, or none unless `run` is a `Run`."""
    return run.unexplained if isinstance(run, Run) else []


def _to_sequence(source: object) -> Sequence[Explanation]:
    """Return one run's explanations, without loading a `Run`."""
    if isinstance(source, str | os.PathLike):
        return read(source)
    if isinstance(source, Run):
        return source
    items: Sequence[Any] = list(source) if isinstance(source, Iterable) else [source]
    for item in items:
        if not isinstance(item, Explanation):
            raise InputError(f"Expected explanations from hexp.explain or hexp.read, got {item!r:.40}.")
    return items


def _split_into_runs(source: object) -> list[Sequence[Explanation]]:
    """Return each run in `source`. Single explanations are collected into one run for each method."""
    if isinstance(source, Run | str | os.PathLike) or not isinstance(source, Iterable):
        return [_to_sequence(source)]
    runs: dict[str | int, Sequence[Explanation]] = {}
    by_method: dict[str, list[Explanation]] = defaultdict(list)
    for index, item in enumerate(source):
        if isinstance(item, Explanation):
            by_method[item.method].append(item)
            runs[item.method] = by_method[item.method]
        else:
            runs[index] = _to_sequence(item)
    return list(runs.values())


def _name_runs(runs: Sequence[Sequence[Explanation]]) -> dict[str, Sequence[Explanation]]:
    runs = [run for run in runs if run or get_unexplained(run)]
    descriptions = [
        (run.settings["method"], run.settings.get("model")) if isinstance(run, Run) else (run[0].method, run[0].model)
        for run in runs
    ]
    model_counts = Counter(method for method, _ in set(descriptions))
    named_runs: dict[str, Sequence[Explanation]] = {}
    for number, (run, (method, model)) in enumerate(zip(runs, descriptions), start=1):
        name = f"{method}, {model}" if model_counts[method] > 1 else method
        named_runs[f"{name} ({number})" if name in named_runs else name] = run
    return named_runs


def match_rows(first: Sequence[PredictionRecord], second: Sequence[PredictionRecord]) -> dict[int, int]:
    """Pair the rows of two runs: by id and text, or else by text, or else by an id that is not a number.

    A number alone pairs nothing, because it may be a row number. Neither does a missing value.

    Args:
        first: One run's records.
        second: The other's.

    Returns:
        For each index into `first` that has a match, in ascending order, the index into `second`.
    """
    key_functions: list[Callable[[PredictionRecord], Hashable]] = [
        lambda record: (record.id, record.text),
        lambda record: record.text,
        lambda record: object() if _AMBIGUOUS_ID.fullmatch(str(record.id)) else record.id,
    ]
    matches: dict[int, int] = {}
    for get_key in key_functions:
        matched_indices = set(matches.values())
        candidates: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, record in enumerate(second):
            if index not in matched_indices:
                candidates[get_key(record)].append(index)
        for index, record in enumerate(first):
            if index not in matches and (indices := candidates.get(get_key(record))):
                matches[index] = indices.popleft()
    return dict(sorted(matches.items()))

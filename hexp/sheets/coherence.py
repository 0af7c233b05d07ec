"""`hexp.sheets.score`: how often a method's span leads raters to the model's prediction."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, override

import numpy as np
import pandas as pd

from hexp.errors import InputError
from hexp.metrics.bootstrap import Interval, bootstrap_interval
from hexp.sheets.sheet_files import NOT_APPLICABLE, is_same_phrase, parse_answer, read_sheet
from hexp.sheets.study import read_key
from hexp.tabular.rows import normalize_name

_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".csv", ".tsv", ".xls", ".ods", ".numbers")
"""This includes formats that cannot be read, so that such a sheet is reported and not skipped."""
_MAX_REPORTED_ERRORS = 20


@dataclass(frozen=True, repr=False)
class Ratings:
    """A study's results. The intervals are 95% bootstrap intervals over texts.

    Attributes:
        coherence: A row for each method. It has the fraction of answers that match the prediction, averaged over
            texts, where N/A is a mismatch; the counts of answers, N/A and blanks; the mean span length; and agreement.
        differences: A row for each pair of methods, with their paired difference in coherence.
        agreement: Krippendorff's alpha between raters, over all spans.
        answers: A row for each rater and text. A blank answer is missing.
        simulated: Whether a program generated the answers.
    """

    coherence: pd.DataFrame
    differences: pd.DataFrame
    agreement: float
    answers: pd.DataFrame
    simulated: bool

    @override
    def __repr__(self) -> str:
        answered = self.answers.dropna(subset="answer")
        noun = "SIMULATED raters, not people" if self.simulated else "raters"
        headline = (
            f"{len(answered)} answers from {answered['rater'].nunique()} {noun}; agreement (alpha) {self.agreement:.2f}"
        )
        tables = [table.round(3).to_string() for table in (self.coherence, self.differences) if len(table)]
        return "\n\n".join([headline, *tables])


def compute_krippendorff_alpha(answers: pd.DataFrame) -> float:
    """Return the nominal alpha of ``answer``, where a unit is a ``text`` and a ``method``. Blanks are ignored."""
    counts = answers.groupby(["text", "method"])["answer"].value_counts().unstack(fill_value=0).to_numpy(float)
    counts = counts[counts.sum(axis=1) > 1]  # Shape: (units with two answers or more, distinct answers).
    unit_sizes = counts.sum(axis=1)
    total = counts.sum()
    expected_disagreement = total**2 - (counts.sum(axis=0) ** 2).sum()
    observed_disagreement = ((unit_sizes**2 - (counts**2).sum(axis=1)) / (unit_sizes - 1)).sum()
    if not expected_disagreement:
        return math.nan
    return float(1 - (total - 1) * observed_disagreement / expected_disagreement)


def _is_sheet(path: Path) -> bool:
    is_hidden_or_lock_file = path.name.startswith((".", "~$"))
    has_sheet_name = path.suffix.lower() in _SPREADSHEET_SUFFIXES or path.name.lower().startswith("rater")
    return has_sheet_name and not is_hidden_or_lock_file


def _collect_answers(directory: Path, key: Mapping[str, Any]) -> dict[str, str]:
    """Return the answers by id, from every sheet in `directory`. One `InputError` reports all invalid rows."""
    answers: dict[str, str] = {}
    locations: dict[str, str] = {}
    errors = []
    for path in filter(_is_sheet, sorted(directory.iterdir())):
        try:
            items = read_sheet(path)
        except InputError as error:
            errors.append(str(error))
            continue
        for location, item in items:
            item_id = normalize_name(item.id)
            answer = parse_answer(item.answer, key["labels"])
            if item_id not in key["items"]:
                errors.append(f"{location}: the id {item.id!r} is not in this study.")
            elif item.phrase and not is_same_phrase(item.phrase, key["items"][item_id]["phrase"]):
                errors.append(f"{location}: the phrase is not that of the id {item.id!r}. Was one column sorted alone?")
            elif answer is None:
                if normalize_name(item.answer):
                    errors.append(f"{location}: {item.answer!r} is not one of {', '.join(key['labels'])}, N/A.")
            elif answers.setdefault(item_id, answer) != answer:
                errors.append(f"{location}: the id {item.id!r} has another answer in {locations[item_id]}.")
            else:
                locations.setdefault(item_id, location)
    if len(errors) > _MAX_REPORTED_ERRORS:
        errors[_MAX_REPORTED_ERRORS:] = [f"and {len(errors) - _MAX_REPORTED_ERRORS} more."]
    if errors:
        raise InputError("\n".join(["The sheets cannot be scored yet:", *errors]))
    return answers


def _summarize_method(answers: pd.DataFrame, coherence_by_text: pd.Series) -> dict[str, float]:
    return {
        **dict(zip(("coherence", "low", "high", "texts"), bootstrap_interval(coherence_by_text))),
        "answers": int(answers["answer"].notna().sum()),
        NOT_APPLICABLE: int((answers["answer"] == NOT_APPLICABLE).sum()),
        "missing": int(answers["answer"].isna().sum()),
        "span words": answers.drop_duplicates("text")["words"].mean(),
        "agreement": compute_krippendorff_alpha(answers),
    }


def score(folder: str | os.PathLike[str]) -> Ratings:
    """Compute each method's coherence from the returned sheets, which may be missing or partly filled.

    Args:
        folder: The directory that `export` wrote, with the returned sheets in it under any name.

    Returns:
        The results.

    Raises:
        InputError: There are no answers, or some rows are invalid. The message lists those by file and row.
    """
    directory = Path(folder).expanduser()
    key = read_key(directory)
    answers_by_id = _collect_answers(directory, key)
    if not answers_by_id:
        raise InputError(f"No sheet in {directory} has any answers yet.")
    answers = pd.DataFrame(
        [{"id": item_id, **item, "answer": answers_by_id.get(item_id)} for item_id, item in key["items"].items()]
    )
    answers["match"] = np.where(answers["answer"].isna(), np.nan, answers["answer"] == answers["predicted"])
    by_text = answers.groupby(["text", "method"])["match"].mean().unstack()
    summaries = {
        method: _summarize_method(answers[answers["method"] == method], by_text[method]) for method in key["methods"]
    }
    differences = {
        f"{first} - {second}": bootstrap_interval(by_text[first] - by_text[second])
        for first, second in combinations(key["methods"], 2)
    }
    return Ratings(
        coherence=pd.DataFrame.from_dict(summaries, orient="index"),
        differences=pd.DataFrame(list(differences.values()), index=list(differences), columns=Interval._fields),
        agreement=compute_krippendorff_alpha(answers),
        answers=answers,
        simulated=key["simulated"],
    )

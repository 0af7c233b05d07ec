"""Simulated answers, which demonstrate a study without raters. They say nothing about any method."""

import os
from pathlib import Path

import numpy as np

from hexp.errors import InputError
from hexp.sheets.sheet_files import NOT_APPLICABLE, SheetItem, read_sheet, write_sheet
from hexp.sheets.study import KEY_FILENAME, read_key
from hexp.storage import write_json

_PREDICTION_WEIGHT = 6
"""The extra weight of the predicted class, where each label, N/A and a blank have a weight of 1."""


def fill_with_simulated_answers(folder: str | os.PathLike[str], seed: int = 0) -> None:
    """Answer every sheet at random, in the same way for every method, and mark the study as simulated.

    Args:
        folder: The directory that `export` wrote.
        seed: Determines the answers.

    Raises:
        InputError: A sheet already has an answer.
    """
    directory = Path(folder).expanduser()
    key = read_key(directory)
    sheets = {path: [item for _, item in read_sheet(path)] for path in sorted(directory.glob("rater-*"))}
    if any(item.answer for items in sheets.values() for item in items):
        raise InputError(f"{directory} already has answers, and simulated ones would replace them.")
    write_json(directory / KEY_FILENAME, {**key, "simulated": True})
    rng = np.random.default_rng(seed)
    for path, items in sheets.items():
        answered_items = []
        for item in items:
            span = key["items"][item.id]
            choices = [*key["labels"], NOT_APPLICABLE, "", *[span["predicted"]] * _PREDICTION_WEIGHT]
            answered_items.append(SheetItem(item.id, span["phrase"], str(rng.choice(choices))))
        write_sheet(path, answered_items, key["labels"])

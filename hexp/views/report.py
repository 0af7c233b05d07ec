"""`hexp.report`: the browser as one HTML file that works offline."""

import copy
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.runs.run_directory import Run
from hexp.runs.sources import RunSource, group_by_method
from hexp.storage import write_atomically
from hexp.views.browser_data import (
    BrowserData,
    Row,
    RunData,
    build_detail,
    build_run_data,
    convert_to_json_data,
    select_initial_run,
)
from hexp.views.html import bundle_script, read_asset, render_template
from hexp.views.view_model import restate_for_class

MAX_LISTED_TEXTS = 2000
"""More texts would make the page slow to open."""
EXAMPLES_PER_DRIVER = 10


def _select_listed_keys(runs: Sequence[RunData]) -> set[int]:
    """Select examples of each driver, then changed predictions and errors up to half the limit, then the rest."""
    examples = [
        run.rows[row].key for run in runs for driver in run.drivers for row in driver.rows[:EXAMPLES_PER_DRIVER]
    ]
    changed = [key for run in runs for changes in run.changes for key in changes or ()]
    errors = [row.key for run in runs for row in run.rows if row.is_error]
    notable = islice(dict.fromkeys([*changed, *errors]), MAX_LISTED_TEXTS // 2)
    ordered_keys = [*examples, *notable, *(row.key for run in runs for row in run.rows)]
    return set(islice(dict.fromkeys(ordered_keys), MAX_LISTED_TEXTS))


def _embed_details(
    run: RunData, explanations: Sequence[Explanation], targets: Mapping[int, list[str | None]]
) -> RunData:
    """Add details to the rows whose keys are in `targets`, and reduce the others to what the filters count."""
    rows: list[Row] = []
    for index, row in enumerate(run.rows):
        if row.key not in targets:
            row = copy.replace(row, id=None, segments=None, target=None, reason_spans=())
        elif index < len(explanations):
            explanation = explanations[index]
            restated = [restate_for_class(explanation, target, run.classes) for target in targets[row.key]]
            by_target = {version.target: version for version in [explanation, *restated]}
            row = copy.replace(row, details=tuple(build_detail(version, run.classes) for version in by_target.values()))
        rows.append(row)
    return copy.replace(run, rows=rows)


def report(
    runs: RunSource, path: str | os.PathLike[str], *, title: str = "Explanations", failures: Sequence[str] | None = None
) -> Path:
    """Write the browser, without the parts that need the model, as one HTML page.

    The page lists up to 2,000 texts, and its overview counts every text.

    Args:
        runs: As the `explanations` of `hexp.browse`.
        path: The file to write. Its suffix is ``.html`` or ``.htm``.
        title: The page's heading.
        failures: A line for each row that could not be explained. The default is what the runs recorded.

    Returns:
        `path`.

    Raises:
        InputError: `path` has another suffix, or `runs` is empty or holds something else.
    """
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"`path` must end in .html, because a report is an HTML page, got {str(path)!r}.")
    runs_by_name = group_by_method(runs)
    run_data = build_run_data(runs_by_name)
    listed_keys = _select_listed_keys(run_data)
    targets: dict[int, list[str | None]] = {key: [] for key in listed_keys}
    for run in run_data:
        driver_targets = [(run.rows[row], driver.target) for driver in run.drivers for row in driver.rows]
        for row, target in [*((row, row.target) for row in run.rows), *driver_targets]:
            if row.key in targets and target not in targets[row.key]:
                targets[row.key].append(target)
    run_data = [
        _embed_details(run, explanations, targets) for run, explanations in zip(run_data, runs_by_name.values())
    ]
    if failures is None:
        stored_runs = [run for run in runs_by_name.values() if isinstance(run, Run)]
        failures = [f"Id {failure.id}: {failure.error}" for run in stored_runs for failure in run.failures]
    page = render_template(
        "report.html",
        title=title,
        data=convert_to_json_data(BrowserData(run_data, initial_run=select_initial_run(run_data))),
        text_count=len({row.key for run in run_data for row in run.rows}),
        listed_count=len(listed_keys),
        failures=failures,
        style_sheet=read_asset("style.css"),
        script=bundle_script("page"),
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return path

"""`reproduce`: select the settings of experiments, print their cost, and run them."""

from __future__ import annotations  # `inspect.signature` would evaluate the names imported for type checking.

import fnmatch
import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hexp.errors import InputError, check_choice, check_integer, warn_user
from hexp.experiments.definitions.registry import EXPERIMENTS, iterate_settings
from hexp.experiments.overrides import apply_overrides
from hexp.experiments.result_store import (
    Results,
    ResultStore,
    SettingLockedError,
    committed_folder,
    runs_folder,
)
from hexp.experiments.setting_run import ExamplesCache, SettingRun
from hexp.experiments.specs import (
    ACCURACY,
    SettingSpec,
    get_preset,
)
from hexp.models.classifier import Classifier
from hexp.runs.runner import Executor, create_executor

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)


def reproduce(
    names: str | Sequence[str] | None = None,
    preset: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    methods: Sequence[str] | None = None,
    texts: int | None = None,
    extra: Mapping[str, Any] | None = None,
    model: Classifier | None = None,
    data: Any = None,
    client: Client | None = None,
    worker_device: str | None = None,
    dry_run: bool = False,
) -> Results:
    """Print the estimated cost of experiments, and then compute the rows that are not yet saved.

    Several processes can run at once with the same `out`: each skips the settings that another is writing.

    Args:
        names: Experiment keys, setting keys, or patterns of setting keys such as ``lambda.imdb.*``. By default all.
        preset: ``quick``, ``standard`` or ``paper``. By default ``HEXP_PRESET``, or else ``quick``.
        out: The result store. By default ``figures/data`` for ``standard`` in a checkout, and else ``runs/<preset>``.
        methods: Compute only these method keys, and those in `extra`. ``accuracy`` counts as one.
        texts: Run each method on this many first texts of each sample, in place of the preset's counts.
        extra: Your own rows by name: each a function, or a dict of options that include ``method``. On a public
            checkpoint, the standard preset starts from the committed rows, so the results pair yours with them.
        model: Your own classifier, in place of a public or fine-tuned one.
        data: Your own labelled texts, from `hexp.read_texts` or as ``(texts, labels)``, in place of the data sets.
        client: A Dask client to explain on. Training stays in this process.
        worker_device: Where its workers put the model.
        dry_run: Print the cost of each setting and stop.

    Returns:
        All saved rows of the selected settings.

    Raises:
        InputError: If an argument is invalid, a data set is unavailable, the saved rows come from other weights or
            settings, or a method fails on every text. The other settings are completed first.
    """
    preset = get_preset(preset)
    if texts is not None:
        check_integer("texts", texts)
    has_overrides = bool(extra) or model is not None or data is not None
    store = ResultStore(_choose_directory(preset, out, has_overrides))
    committed_store = ResultStore(committed_folder()) if has_overrides and preset == "standard" else None
    executor = create_executor(client, worker_device)

    if isinstance(names, str):
        names = [names]
    settings_by_name = {
        name: apply_overrides(_find_settings(name, preset), extra=extra, model=model, data=data)
        for name in names or EXPERIMENTS
    }
    settings = [setting for selected in settings_by_name.values() for setting in selected]
    valid_keys = dict.fromkeys([ACCURACY, *(spec.key for setting in settings for spec in setting.methods)])
    for key in methods or ():
        check_choice("method", key, valid_keys)
    method_keys = None if methods is None else {*methods, *(extra or ())}

    examples_cache: ExamplesCache = {}
    runs: list[SettingRun] = []
    for name, selected in settings_by_name.items():
        # One generated corpus can replace several data sets, and their settings then have the same key.
        run_by_key: dict[str, SettingRun] = {}
        for setting in selected:
            run = SettingRun(
                restrict_setting(setting, method_keys, texts), preset, store, committed_store, examples_cache
            )
            run_by_key.setdefault(run.labels.key, run)
        _print_cost(f"{name} ({preset})", list(run_by_key.values()), per_setting=dry_run)
        runs += run_by_key.values()

    if not dry_run:
        _execute_all(runs, executor)
    return Results(store.get_path(run.labels.key) for run in runs)


def _execute_all(runs: Iterable[SettingRun], executor: Executor) -> None:
    """Run every setting before raising any error, so that one fault does not stop an unattended run."""
    errors = []
    for run in runs:
        try:
            run.execute(executor)
        except SettingLockedError:
            warn_user(f"Skipped {run.labels.key}, since another process is writing it.")
        except InputError as error:
            logger.info("%s failed: %s", run.labels.key, error)
            errors.append(error)
    if errors:
        raise InputError("\n".join(dict.fromkeys(map(str, errors)))) from errors[0]


def _choose_directory(preset: str, out: str | os.PathLike[str] | None, has_overrides: bool) -> Path:
    committed = committed_folder()
    may_write_committed = preset == "standard" and not has_overrides
    if out is None:
        return committed if may_write_committed and committed.is_dir() else runs_folder() / preset
    if not may_write_committed and Path(out).resolve() == committed.resolve():
        raise InputError(f"{out} holds only the standard preset's own results. Pass a different `out`.")
    return Path(out)


def _find_settings(name: str, preset: str) -> list[SettingSpec]:
    """Return the settings of the experiment `name`, or else those whose keys match it as a pattern."""
    if name in EXPERIMENTS:
        return EXPERIMENTS[name].get_settings(preset)
    matches = [
        setting for setting in iterate_settings(preset) if fnmatch.fnmatchcase(setting.get_labels(preset).key, name)
    ]
    if not matches:
        raise InputError(
            f"Unknown experiment {name!r}. Choose from: {', '.join(EXPERIMENTS)}; or a setting that a dry run lists."
        )
    return matches


def restrict_setting(setting: SettingSpec, method_keys: Iterable[str] | None, text_count: int | None) -> SettingSpec:
    """Restrict `setting` to `method_keys`, and run every method on `text_count` texts. None changes nothing."""
    if method_keys is not None:
        keys = set(method_keys)
        setting = replace(
            setting,
            methods=[spec for spec in setting.methods if spec.key in keys],
            accuracy_count=setting.accuracy_count if ACCURACY in keys else 0,
        )
    if text_count is None:
        return setting
    return replace(setting, text_count=text_count, methods=[replace(spec, max_texts=None) for spec in setting.methods])


def _print_cost(title: str, runs: Sequence[SettingRun], per_setting: bool) -> None:
    def describe(calls: int, seconds: float) -> str:
        if not seconds:
            return "already saved"
        return f"up to about {calls:,} calls and {math.ceil(seconds / 60):,} min on two cores"

    if not runs:
        print(f"{title}: omitted, since it is not in this preset or HEXP_DATA lacks its data", flush=True)
        return
    costs = {}
    conflicts = []
    for run in runs:
        try:
            costs[run.labels.key] = run.estimate_cost()
        except InputError as error:
            conflicts.append(error)
    total_calls = sum(calls for calls, _ in costs.values())
    total_seconds = sum(seconds for _, seconds in costs.values())
    print(f"{title}: {describe(total_calls, total_seconds) if costs else 'cannot be resumed'}", flush=True)
    if per_setting:
        for key, cost in costs.items():
            print(f"  {key}: {describe(*cost)}")
        for conflict in conflicts:
            print(f"  {conflict}")

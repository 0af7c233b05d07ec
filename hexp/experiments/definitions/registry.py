"""Every experiment by key, in the order in which `reproduce` runs them."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from hexp.experiments.definitions import babiker2023, ju2023
from hexp.experiments.definitions.benchmarks import agreement, exact, removal, speed
from hexp.experiments.specs import ExperimentSpec, SettingSpec

EXPERIMENTS: dict[str, ExperimentSpec[Any]] = {
    experiment.key: experiment
    for module in (ju2023, babiker2023, exact, removal, agreement, speed)
    for experiment in module.EXPERIMENTS
}


def iterate_settings(preset: str) -> Iterator[SettingSpec]:
    """Yield the settings of every experiment. One that several experiments select is yielded for each."""
    for experiment in EXPERIMENTS.values():
        yield from experiment.get_settings(preset)


@cache
def get_method_names() -> dict[str, str]:
    """Return the display name of each method key."""
    return {method.key: method.display_name for setting in iterate_settings("standard") for method in setting.methods}


@cache
def get_model_names() -> dict[str, str]:
    """Return the display name of each model key."""
    names = {setting.model.key: setting.model.display_name for setting in iterate_settings("standard")}
    return names | {"bert-base-uncased": "BERT-base (one epoch)"}  # Results of format version 2 have this model.

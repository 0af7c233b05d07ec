"""Conversions from the older versions of stored formats to the current ones. ``docs/formats.md`` lists the versions.

Each function takes decoded JSON of any version, and leaves data of the current version unchanged. The tables of
``hexp-results`` are converted beside their store, in `hexp.experiments`.
"""

from collections.abc import Mapping
from typing import Any

_OBSOLETE_RUN_SETTINGS = ("algorithm", "texts", "labels", "ids")


def migrate_explanation(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert a ``hexp-explanation``.

    Version 1 has no reasons, which `Explanation` derives from the scores. Versions 1 and 2 have the probability of
    the target class only, so the predicted class's is known where the two classes are the same.
    """
    if data["version"] < 3 and data["target"] == data["predicted"]:
        return {**data, "predicted_probability": data["probability"]}
    return data


def migrate_run_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the settings of a ``hexp-run``, for comparison with those of a rerun.

    Version 1 predates method versions. Older versions hash the whole input, or the code of a custom algorithm,
    where a rerun now compares each saved row.
    """
    current_settings = {name: value for name, value in settings.items() if name not in _OBSOLETE_RUN_SETTINGS}
    return {"method_version": 1, **current_settings}


def migrate_checkpoint_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the metadata of a ``hexp-checkpoint``.

    Version 1 was written between epochs, so has no batch losses. Versions 1 and 2 have the first preprocessing.
    """
    return {"losses": [], "preprocessing": 1, **metadata}


def migrate_cache_owner(saved_owner: Mapping[str, Any], current_owner: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 of ``hexp-cache`` has no `name` or `arguments`, and takes those of the first function that opens it."""
    return {**current_owner, **saved_owner}

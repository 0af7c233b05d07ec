"""Training settings, their validation, and their defaults for each type of network."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from hexp.errors import InputError, check_choice, check_integer
from hexp.models.networks import NETWORKS

_MINIMUM_INTEGERS = {
    "epochs": 1,
    "patience": 1,
    "batch_size": 1,
    "width": 2,
    "vocabulary": 3,
    "warmup_steps": 0,
    "seed": 0,
}
_ENCODER_BATCH_SIZE = 16
_ENCODER_LEARNING_RATE = 3e-5
_ENCODER_SFFA_EMBEDDING_RATE = 1e-2
_CNN_SFFA_WARMUP_STEPS = 120
_MAX_PLATEAU_EPOCHS = 100
_NETWORK_PLATEAU_PATIENCE = 3
_ENCODER_PLATEAU_PATIENCE = 2
_MIN_PLATEAU_EPOCH_STEPS = 150
"""An epoch of fewer steps changes the validation accuracy too little to show whether training has converged."""
MIN_DEFAULT_BATCH_SIZE = 8


@dataclass(frozen=True)
class Recipe:
    """Every setting that determines a training run. ``docs/training.md`` describes each.

    The field names are stored: they are keys of ``hexp.json`` and of checkpoints.
    """

    network: str
    sffa: bool = False
    lam: float = 0.0006
    sffa_target: str = "gold"
    warmup_steps: int = 0
    scored: str = "t"
    max_words: int | None = None
    keep: str = "first"
    epochs: int = 2
    patience: int = 2
    validation: float = 0.1
    batch_size: int = 128
    learning_rate: float = 1e-3
    embedding_rate: float = 5e-3
    schedule: str = "linear"
    dropout: float = 0.3
    width: int = 256
    vocabulary: int = 25_000
    seed: int = 0
    lr_warmup: float = 0

    def __post_init__(self) -> None:
        check_choice("sffa_target", self.sffa_target, ("gold", "predicted"))
        check_choice("scored", self.scored, ("t",) if self.network in NETWORKS else ("t", "x"))
        check_choice("keep", self.keep, ("first", "last"))
        check_choice("schedule", self.schedule, ("linear", "constant", "plateau"))
        for name, minimum in _MINIMUM_INTEGERS.items():
            check_integer(name, getattr(self, name), minimum)
        if self.max_words is not None:
            check_integer("max_words", self.max_words)
        for name in ("lam", "learning_rate", "embedding_rate"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not value > 0:
                raise InputError(f"`{name}` must be a number > 0, got {value!r}.")
        for name in ("validation", "dropout", "lr_warmup"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < 1:
                raise InputError(f"`{name}` must be a fraction >= 0 and < 1, got {value!r}.")
        if self.lr_warmup and self.schedule == "plateau":
            raise InputError(
                f"`lr_warmup` ({self.lr_warmup}) is a fraction of all steps, whose number the schedule 'plateau' does "
                "not know. Pass `epochs`, with the schedule 'linear' or 'constant'."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. An `lr_warmup` of 0 is omitted, as in recipes that were stored without that field."""
        settings = asdict(self)
        if not self.lr_warmup:
            del settings["lr_warmup"]
        return settings


def make_recipe(network: str, sffa: bool, options: Mapping[str, Any], text_count: int) -> Recipe:
    """Complete the user's options with the defaults for `network`.

    With `epochs`, the learning rates decay to zero. Without it, training lasts while validation improves.

    Args:
        network: A key of `NETWORKS`, or the name of a pretrained encoder.
        sffa: Whether the embedding loss is used.
        options: Values for other fields of `Recipe`.
        text_count: The number of texts, which bounds the default batch size.

    Raises:
        InputError: An option is unknown or invalid.
    """
    option_names = [field.name for field in fields(Recipe) if field.name not in ("network", "sffa")]
    for name in options:
        check_choice("training option", name, option_names)
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    defaults: dict[str, Any] = {"batch_size": Recipe.batch_size}
    if network not in NETWORKS:
        learning_rate = options.get("learning_rate", _ENCODER_LEARNING_RATE)
        defaults["batch_size"] = _ENCODER_BATCH_SIZE
        defaults["learning_rate"] = learning_rate
        defaults["embedding_rate"] = _ENCODER_SFFA_EMBEDDING_RATE if sffa else learning_rate
    if sffa and network == "cnn":
        defaults["warmup_steps"] = _CNN_SFFA_WARMUP_STEPS
    if "epochs" not in options and options.get("validation") != 0 and options.get("schedule") != "linear":
        max_batch_size = max(MIN_DEFAULT_BATCH_SIZE, text_count // _MIN_PLATEAU_EPOCH_STEPS)
        defaults["batch_size"] = min(defaults["batch_size"], max_batch_size)
        defaults["epochs"] = _MAX_PLATEAU_EPOCHS
        defaults["schedule"] = "plateau"
        defaults["patience"] = _NETWORK_PLATEAU_PATIENCE if network in NETWORKS else _ENCODER_PLATEAU_PATIENCE
    return Recipe(network, bool(sffa), **(defaults | options))

"""The arguments of `hexp.load`, as the loaders receive them."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hexp.errors import InputError, warn_user
from hexp.models.hub import ModelSource
from hexp.text import to_list

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HUB_OPTIONS = ("revision", "allow_pickle")
TORCH_OPTIONS = ("device", "precision", *HUB_OPTIONS)
"""The options of every loader that runs a torch module."""
_UNIVERSAL_OPTIONS = ("source", "name", "batch_size")
_MIN_LABEL_PREFIX_LENGTH = 3


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `hexp.load`, which documents them. None stands for an option that was not given."""

    source: Any
    tokenizer: PreTrainedTokenizerBase | None
    labels: Iterable[object] | None
    output: str | None
    device: str | None
    batch_size: int | None
    precision: str | None
    task: str | None
    template: str | None
    windows: str | None
    retries: int | None
    cache: str | os.PathLike[str] | None
    revision: str | None
    allow_pickle: bool
    name: str | None

    @cached_property
    def model_source(self) -> ModelSource | None:
        """The checkpoint, if `source` is a directory or a name on the hub."""
        if not isinstance(self.source, str | os.PathLike):
            return None
        return ModelSource.resolve(self.source, self.revision, self.allow_pickle)

    def has_file(self, filename: str) -> bool:
        """Return whether `source` is a checkpoint that contains `filename`."""
        return self.model_source is not None and self.model_source.find_file(filename) is not None

    def is_instance(self, module_name: str, class_name: str) -> bool:
        """Return whether `source` is an instance of a library's class, without importing the library."""
        return module_name in sys.modules and isinstance(self.source, getattr(sys.modules[module_name], class_name))

    def check_applicable(self, description: str, *applicable: str) -> None:
        """Reject every other option, since ignoring one would explain another model than the caller means.

        Args:
            description: The kind of source, for the message.
            *applicable: The names of the options that apply to it.

        Raises:
            InputError: Another option was given.
        """
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in _UNIVERSAL_OPTIONS or value is None or value is False:
                continue
            if field.name == "precision" and value == "float32":
                continue
            if field.name in HUB_OPTIONS and self.model_source is None:
                raise InputError(f"`{field.name}` does not apply to an object, only to a name on the hub.")
            if field.name not in applicable:
                raise InputError(f"`{field.name}` does not apply to {description}.")

    def resolve_labels(self, model_labels: Iterable[object] | None = None) -> list[str] | None:
        """Return the class names in column order. `labels` may rename the model's classes, but never swaps them.

        Args:
            model_labels: The model's own class names, if it has any.

        Raises:
            InputError: `labels` is unordered, or puts some of the model's names in other columns.
        """
        if isinstance(self.labels, set | frozenset):
            raise InputError("`labels` is a set, which has no order. Pass a list, in the order of the model's columns.")
        given_names = _to_names(self.labels)
        model_names = _to_names(model_labels)
        if given_names is None or model_names is None or len(given_names) != len(model_names):
            return given_names or model_names
        columns = [_find_column(name, model_names) for name in given_names]
        if all(column in (None, index) for index, column in enumerate(columns)):
            return given_names
        if set(columns) != set(range(len(model_names))):
            raise InputError(f"labels={given_names} conflicts with the model's classes, {model_names}. Use that order.")
        warn_user(f"labels={given_names} is matched by name to the model's own order, {model_names}.")
        return [given_names[columns.index(column)] for column in range(len(model_names))]


def _to_names(labels: Iterable[object] | None) -> list[str] | None:
    return None if labels is None else list(map(str, to_list(labels, "labels")))


def _find_column(label: str, model_names: Sequence[str]) -> int | None:
    """Return the one class whose name equals `label` or shares a prefix with it, as ``pos`` does with ``Positive``."""
    label = label.strip().casefold()
    names = [name.strip().casefold() for name in model_names]
    if label in names:
        return names.index(label)
    matches = [
        index
        for index, name in enumerate(names)
        if min(len(name), len(label)) >= _MIN_LABEL_PREFIX_LENGTH and (name.startswith(label) or label.startswith(name))
    ]
    return matches[0] if len(matches) == 1 else None

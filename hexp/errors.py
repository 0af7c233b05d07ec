"""The exception for invalid input, the argument checks that raise it, and warnings."""

import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from numbers import Integral
from pathlib import Path
from types import ModuleType

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"


class InputError(ValueError):
    """The caller's text, model, file or option is invalid. The message names the cause."""


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the nearest caller outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `InputError` unless `value`, of the parameter `name`, is in `choices`."""
    if value not in list(choices):  # A list also accepts an unhashable value.
        raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(map(str, choices))}.")


def check_integer(name: str, value: object, minimum: int = 1) -> None:
    """Raise `InputError` unless `value`, of the parameter `name`, is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"`{name}` must be an integer >= {minimum}, got {value!r}.")


def check_format(data: object, format_name: str, max_version: int) -> None:
    """Check the ``format`` and ``version`` keys of stored data.

    Args:
        data: The decoded JSON.
        format_name: The expected format, such as ``hexp-run``.
        max_version: The newest version that this release reads.

    Raises:
        InputError: The data has another format, or was written by a newer release.
    """
    if not isinstance(data, Mapping) or data.get("format") != format_name:
        raise InputError(f"The data is not in the format {format_name!r}.")
    if data.get("version") not in range(1, max_version + 1):
        raise InputError(
            f"This {format_name} has format version {data.get('version')!r}, and this release reads up to "
            f"version {max_version}. Upgrade hexp."
        )


def import_optional_dependency(module_name: str, extra: str) -> ModuleType:
    """Import a module that only an extra installs.

    Args:
        module_name: The module to import.
        extra: The extra in ``pyproject.toml`` that provides it.

    Returns:
        The module.

    Raises:
        InputError: The module is not installed. The message has the install command.
    """
    try:
        return import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"This requires the package {module_name!r}. Install it, or run in a checkout: pip install '.[{extra}]'"
        ) from error


@contextmanager
def wrap_parse_errors(message: str) -> Iterator[None]:
    """Convert any exception of a parsing library into an `InputError` that starts with `message`.

    The exception types are not listed, because each layer of a format (zip, XML, codec) has its own.
    """
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{message} ({error}).") from error

"""The methods by name, with their versions, limits and cost estimates. Importing this module does not import torch."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from inspect import getfullargspec
from numbers import Real
from typing import Any

import numpy as np

from hexp.errors import InputError, check_choice, check_integer
from hexp.methods import acd, baselines, custom, he_fast, hierarchy, integrated_gradients, lime, loo, sffa
from hexp.methods.attribution import Attribution

DEFAULT_METHOD = "he-fast"

type MethodArgument = str | Callable[..., Any] | MethodSpec
"""A key of `METHODS`, a user's own algorithm, or a method that is not registered."""

_INTEGER_OPTION_RANGES = {
    "budget": (2, math.inf),
    "layers": (1, math.inf),
    "radius": (0, math.inf),
    "window": (0, math.inf),
    # `max_calls` does not bound the time or memory that these three take.
    "samples": (2, 1_000_000),
    "runs": (1, 1_000),
    "steps": (2, 5_000),
}


@dataclass(frozen=True)
class MethodSpec:
    """An explanation method.

    Attributes:
        name: The name that explanations record.
        function: ``function(scorer, rng, *, options)``. Its keyword-only parameters are the method's options.
        estimate: ``estimate(word_count, **options)`` returns the approximate number of model calls, if that is known.
        version: Increases whenever the method's results change, so that stored results are not reused.
        max_words: The longest text that the method explains within 3 GB of memory.
        algorithm: The user's own function, if `function` wraps one.
        default_mask: The mask mode if the user names none. The default is the model's.
    """

    name: str
    function: Callable[..., Attribution]
    estimate: Callable[..., int] | None = None
    version: int = 1
    max_words: int = 20_000
    algorithm: Callable[..., Any] | None = None
    default_mask: str | None = None

    @classmethod
    def resolve(cls, method: MethodArgument) -> MethodSpec:
        """Return the spec of `method`.

        Raises:
            InputError: `method` is an unknown name, or a function with an unsupported parameter.
        """
        if isinstance(method, MethodSpec):
            return method
        if callable(method):
            name, function = custom.wrap_custom_algorithm(method)
            # Saved results are matched by the method's name, so it must not be that of a built-in method.
            return cls(f"custom-{name}" if name in METHODS else name, function, algorithm=method)
        check_choice("method", method, METHODS)
        return METHODS[method]

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The method's options and their default values."""
        return getfullargspec(self.function).kwonlydefaults or {}

    def validate_options(self, options: Mapping[str, Any], shared_names: Collection[str] = ()) -> dict[str, Any]:
        """Check a user's options before any text is explained.

        Args:
            options: Values for some of the method's options.
            shared_names: The options that every method has, for the error message.

        Returns:
            Every option's value, as it is stored in JSON.

        Raises:
            InputError: An option is unknown, or its value is invalid.
        """
        values = dict(self.defaults)
        for name, value in options.items():
            check_choice(f"{self.name} option", name, [*self.defaults, *shared_names])
            values[name] = value.item() if isinstance(value, np.generic) else value
            _check_option(name, values[name], self.defaults[name])
        try:
            return json.loads(json.dumps(values))
        except TypeError as error:
            raise InputError(f"The options of {self.name} must be JSON values, got {dict(options)!r:.80}.") from error

    def estimate_calls(self, word_count: int, options: Mapping[str, Any] | None = None) -> int:
        """Return the approximate number of model calls for a text. Without `estimate`, that of leave-one-out."""
        if self.estimate is None:
            return loo.estimate_loo_calls(word_count)
        values = {name: (options or {}).get(name, default) for name, default in self.defaults.items()}
        return self.estimate(word_count, **values)


def _check_option(name: str, value: Any, default: object) -> None:
    if value is None and (default is None or name == "layers"):
        return
    if name in _INTEGER_OPTION_RANGES:
        minimum, maximum = _INTEGER_OPTION_RANGES[name]
        check_integer(name, value, minimum=minimum)
        if value > maximum:
            raise InputError(f"`{name}` must be at most {maximum:,}, got {value:,}.")
    elif name == "merge":
        check_choice(name, value, hierarchy.MERGE_RULES)
    elif name == "percentile" and not (isinstance(value, Real) and 0 <= float(value) <= 100):
        raise InputError(f"`percentile` must be a number from 0 to 100, got {value!r}.")
    elif isinstance(default, bool) and value not in (True, False):
        raise InputError(f"`{name}` must be True or False, got {value!r}.")


def _estimate_one_call(word_count: int, **options: object) -> int:
    return 1


METHODS = {
    method.name: method
    for method in (
        MethodSpec(
            "he-fast",
            he_fast.explain_he_fast,
            he_fast.estimate_he_fast_calls,
            version=3,
            max_words=100_000,
            default_mask="del",
        ),
        MethodSpec("he-loo", loo.explain_he_loo, loo.estimate_he_loo_calls),
        MethodSpec("he-lime", lime.explain_he_lime, lime.estimate_he_lime_calls, max_words=600),
        MethodSpec("sffa", sffa.explain_sffa, _estimate_one_call, max_words=5_000),
        MethodSpec("loo", loo.explain_loo, loo.estimate_loo_calls),
        MethodSpec("lime", lime.explain_lime, lime.estimate_lime_calls, max_words=8_000),
        MethodSpec("l-shapley", baselines.explain_l_shapley, baselines.estimate_l_shapley_calls, max_words=5_000),
        MethodSpec("c-shapley", baselines.explain_c_shapley, baselines.estimate_c_shapley_calls, max_words=5_000),
        MethodSpec(
            "integrated-gradients",
            integrated_gradients.explain_integrated_gradients,
            integrated_gradients.estimate_integrated_gradients_calls,
            max_words=5_000,
        ),
        MethodSpec("hedge", baselines.explain_hedge, baselines.estimate_hedge_calls),
        MethodSpec("acd", acd.explain_acd, acd.estimate_acd_calls, version=2, max_words=5_000),
        MethodSpec("shap", baselines.explain_shap, baselines.estimate_shap_calls, max_words=5_000),
        MethodSpec("random", baselines.explain_random, _estimate_one_call, max_words=1_000_000),
    )
}

RELEASED_HE_LIME = MethodSpec(
    "he-lime-released", lime.explain_released_he_lime, lime.estimate_released_he_lime_calls, max_words=600
)
"""HE-LIME as its authors' code computes it. The reproduction compares it with the paper's description."""

"""Checking that a custom algorithm still produces the explanations that it saved.

The algorithm is identified by its behaviour on the saved texts. A hash of its code and state never accepts or rejects
it, and only decides how many texts are explained again: a sample if the hash is unchanged, and otherwise all.
"""

import hashlib
import inspect
import math
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, override

import numpy as np

from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.methods.explainer import Explainer
from hexp.models.classifier import Classifier
from hexp.storage import HASH_LENGTH

_SAMPLE_SIZE = 8
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-5


def check_same_algorithm(
    model: Classifier, explainer: Explainer, saved: Sequence[Explanation], *, has_same_state: bool, context: str
) -> None:
    """Explain saved texts again with a custom algorithm, and compare the scores.

    Args:
        model: The classifier, which is known to be unchanged.
        explainer: The current algorithm with its options.
        saved: The saved explanations.
        has_same_state: Whether `hash_algorithm_state` is what it was when they were saved.
        context: The start of the error message.

    Raises:
        InputError: A score differs. If the state is unchanged, an algorithm that is not deterministic passes.
    """

    def explain_again(explanation: Explanation) -> Explanation:
        return explainer.explain(model, explanation.document, gold=explanation.gold)

    stride = max(1, math.ceil(len(saved) / _SAMPLE_SIZE)) if has_same_state else 1
    for index in range(0, len(saved), stride):
        explanation = saved[index]
        current = explain_again(explanation)
        if _has_same_scores(explanation, current):
            continue
        if has_same_state and not _has_same_scores(current, explain_again(explanation)):
            return
        raise InputError(
            f"{context}: the algorithm of {explanation.method} now gives other scores for {explanation.text!r:.60}. "
            "Pass a different `out`."
        )


def hash_algorithm_state(algorithm: Callable[..., Any]) -> str | None:
    """Hash the code and the values that `algorithm` can reach, or return None if some value cannot be read."""
    digest = hashlib.sha256()
    try:
        _StatePickler(SimpleNamespace(write=digest.update)).dump(algorithm)
    except Exception:
        return None
    return digest.hexdigest()[:HASH_LENGTH]


def _has_same_scores(first: Explanation, second: Explanation) -> bool:
    scores = [{node.positions: node.score for node in explanation.nodes} for explanation in (first, second)]
    return scores[0].keys() == scores[1].keys() and all(
        np.isclose(score, scores[1][positions], rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)
        for positions, score in scores[0].items()
    )


class _StatePickler(pickle.Pickler):
    """Writes the user's functions and classes by value, and those of installed packages by name."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._visited: set[object] = set()

    @override
    def persistent_id(self, value: Any) -> object:
        if isinstance(value, set | frozenset):  # The iteration order differs between processes.
            return sorted(value, key=repr)
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, Classifier):  # It has its own identity check.
            return value.name
        if not isinstance(value, FunctionType | ModuleType | type):
            return None
        if isinstance(value, ModuleType) or value in self._visited or _is_installed(value):
            return value.__name__
        self._visited.add(value)
        if isinstance(value, type):
            members = {name: getattr(member, "fget", member) for name, member in vars(value).items()}
            return value.__bases__, [
                getattr(member, "__func__", member)
                for name, member in members.items()
                if name == "__call__" or not (name.startswith(("__", "_abc")) or inspect.isdatadescriptor(member))
            ]
        names = sorted(set(_iter_global_names(value.__code__)))
        references = [value.__globals__.get(name) for name in names]
        references += [cell.cell_contents for cell in value.__closure__ or ()]
        modules = [item for item in references if isinstance(item, ModuleType) and not _is_installed(item)]
        references += [vars(module).get(name) for module in modules for name in names]
        return value.__code__, value.__defaults__, value.__kwdefaults__, references


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_global_names(constant)


def _is_installed(value: FunctionType | ModuleType | type) -> bool:
    """Return whether `value` is defined by hexp, the standard library or a package in ``site-packages``."""
    module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return module_name.partition(".")[0] in {"hexp", *sys.stdlib_module_names} or "site-packages" in path

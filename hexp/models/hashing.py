"""Hashes of the parts of a model: weights, encodings, fitted estimators and the arguments bound to a function."""

import dis
import hashlib
import inspect
import io
import pickle
from collections import defaultdict
from collections.abc import Buffer, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from numbers import Real
from types import CodeType, FunctionType, MemberDescriptorType
from typing import TYPE_CHECKING, Any, override

import numpy as np

from hexp.errors import InputError
from hexp.models.encodings.base import Encoding
from hexp.storage import HASH_LENGTH, compute_hash
from hexp.text import Pair

if TYPE_CHECKING:
    from torch import nn

_SAMPLED_VALUE_COUNT = 256
_PICKLE_PROTOCOL = 5
_LITERAL_OPCODES = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
"""Which of these loads a literal depends on the Python version."""
# These texts are part of every stored `model_hash`, so they must never change.
_TOKENIZER_PROBE = "Don't  PANIC, café-goers: 3.14 東京\n"
_TOKENIZER_PROBES = (_TOKENIZER_PROBE, Pair(_TOKENIZER_PROBE, "No."))


class ModelHasher:
    """Hashes one model. The weights are read in full only after they have changed."""

    def __init__(self) -> None:
        self._signature: list[object] = []
        self._weight_hashes: dict[str, str] = {}
        self._vocabulary_hashes: dict[int, str] = {}

    def forget_weights(self) -> None:
        """Make the next `hash_weights` read every value. A write to a few values through ``.data`` leaves no trace."""
        self._weight_hashes = {}

    def hash_weights(self, module: nn.Module, prefix: str) -> str:
        """Return the SHA-256 of `prefix` and the bytes of the module's state dict, shortened to `HASH_LENGTH`."""
        leaves = list(_iter_leaves(list(module.state_dict(keep_vars=True).values())))
        signature = _compute_signature(leaves)
        if signature != self._signature:
            self._signature = signature
            self._weight_hashes = {}
        if prefix not in self._weight_hashes:
            digest = hashlib.sha256(prefix.encode())
            for leaf in leaves:
                digest.update(_to_bytes(leaf))
            self._weight_hashes[prefix] = digest.hexdigest()[:HASH_LENGTH]
        return self._weight_hashes[prefix]

    def hash_encoding(self, encoding: Encoding) -> str:
        """Return a hash of the vocabulary, the settings and the token ids of fixed texts.

        The ids cover the template, the normalizer and the special tokens. Unlike a tokenizer's serialized form, they
        are the same in every release of its library.
        """
        token_ids = []
        for text in _TOKENIZER_PROBES:
            with suppress(InputError):  # An encoding may read only single texts, or only pairs.
                token_ids.append([np.asarray(row)[:2].tolist() for row in encoding.build_rows(text)])
        return compute_hash([self._hash_vocabulary(encoding), encoding.settings, token_ids])

    def _hash_vocabulary(self, encoding: Encoding) -> str:
        source = getattr(encoding, "tokenizer", None) or getattr(encoding, "vocabulary", {})
        if len(source) not in self._vocabulary_hashes:
            vocabulary = source if isinstance(source, dict) else source.get_vocab()
            self._vocabulary_hashes[len(source)] = compute_hash(vocabulary)
        return self._vocabulary_hashes[len(source)]


def _iter_leaves(value: Any) -> Iterator[Any]:
    """Flatten state dict entries into tensors and strings. Quantized layers store tuples, dtypes and wrappers."""
    import torch

    if isinstance(value, tuple | list):
        for item in value:
            yield from _iter_leaves(item)
    elif not isinstance(value, torch.Tensor) or value.is_meta:  # An offloaded weight has only a shape.
        yield str(getattr(value, "shape", value))
    elif hasattr(value, "__tensor_flatten__"):
        yield from _iter_leaves([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    else:
        yield value.dequantize() if value.is_quantized else value


def _compute_signature(leaves: list[Any]) -> list[object]:
    """Return a cheap value that changes with the weights. A write through ``.data`` shows only in sampled values."""
    import torch

    signature: list[object] = []
    samples_by_device = defaultdict(list)
    for leaf in leaves:
        if isinstance(leaf, str):
            signature.append(leaf)
            continue
        signature.append((leaf.shape, None if leaf.is_inference() else leaf._version))
        step = (leaf.numel() // _SAMPLED_VALUE_COUNT) | 1  # An odd step does not stay in one column.
        sample = leaf.detach().reshape(-1)[::step].clone(memory_format=torch.contiguous_format)
        samples_by_device[leaf.device].append(sample.view(torch.uint8))
    # Each transfer from a device waits for it, so the samples are joined first.
    return signature + [bytes(_to_bytes(torch.cat(samples))) for samples in samples_by_device.values()]


def _to_bytes(leaf: Any) -> Buffer:
    import torch

    if isinstance(leaf, str):
        return leaf.encode()
    return leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class _EstimatorPickler(pickle.Pickler):
    """Serializes fitted state, for hashing only. It omits what differs between two processes."""

    @override
    def reducer_override(self, value: object) -> Any:
        if value is str:
            return NotImplemented
        if isinstance(value, FunctionType | type):
            return str, (f"{value.__module__}.{value.__qualname__}",)
        if hasattr(value, "__sklearn_tags__"):
            # A vectorizer stores the address of its stop words.
            state = {name: attribute for name, attribute in vars(value).items() if name != "_stop_words_id"}
            return str, (type(value).__qualname__,), state
        return NotImplemented


def hash_estimator(estimator: object) -> str:
    """Return a hash of a scikit-learn estimator's parameters and fitted state.

    Raises:
        InputError: The estimator holds an object that cannot be serialized.
    """
    buffer = io.BytesIO()
    pickler = _EstimatorPickler(buffer, protocol=_PICKLE_PROTOCOL)
    pickler.fast = True  # The memo would record which equal objects are also identical.
    try:
        pickler.dump(estimator)
    except (TypeError, ValueError, RecursionError, pickle.PicklingError) as error:
        raise InputError(
            f"`retries` and `cache` cannot identify this {type(estimator).__name__}: {error}. Wrap it in a function "
            "from a list of texts to their scores, and load that."
        ) from error
    return hashlib.sha256(buffer.getbuffer()).hexdigest()[:HASH_LENGTH]


def hash_bound_arguments(function: object) -> str:
    """Return a hash of the strings and numbers that configure `function`, such as a model id or a temperature.

    They are a partial's arguments, a function's defaults, literals, closure and globals, and an instance's public
    attributes. Clients and other objects are left out, because they differ in each process.
    """
    return compute_hash(_collect_configuration(function))


def _collect_configuration(function: object) -> object:
    if isinstance(function, partial):
        arguments = _select_constants([function.args, function.keywords])
        return [getattr(function.func, "__name__", None), arguments, _collect_configuration(function.func)]
    instance = getattr(function, "__self__", function)
    if hasattr(instance, "__sklearn_tags__"):  # `hash_estimator` identifies it.
        return []
    variables = _get_public_attributes(instance)
    implementation = _get_implementation(function)
    if implementation is None:
        return _select_constants(variables)

    literals = []
    for name, cell in zip(implementation.__code__.co_freevars, implementation.__closure__ or ()):
        with suppress(ValueError):  # The variable is not assigned yet.
            variables[name] = cell.cell_contents
    for instruction in _iter_instructions(implementation.__code__):
        if instruction.opname in _LITERAL_OPCODES and isinstance(instruction.argval, str | Real | tuple):
            literals.append(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL" and instruction.argval in implementation.__globals__:
            variables[instruction.argval] = implementation.__globals__[instruction.argval]
    assigned_names = _find_assigned_names(implementation.__code__)
    # A variable that the function assigns is a counter, and a list or dict may be a log.
    settings = {
        name: value
        for name, value in variables.items()
        if name not in assigned_names and isinstance(value, str | Real | tuple)
    }
    # Every lambda has the same name, so the names that it refers to distinguish it.
    referenced_names = implementation.__code__.co_names if implementation.__name__ == "<lambda>" else ()
    defaults = [implementation.__defaults__, implementation.__kwdefaults__]
    return _select_constants([settings, defaults, sorted(set(map(repr, literals))), referenced_names])


def get_global_strings(function: object) -> dict[str, str]:
    """Return the global strings that `function` reads and does not assign, such as a model id or a prompt."""
    implementation = _get_implementation(function.func if isinstance(function, partial) else function)
    if implementation is None:
        return {}
    code = implementation.__code__
    names = {instruction.argval for instruction in _iter_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    names -= _find_assigned_names(code)
    return {name: value for name in names if isinstance(value := implementation.__globals__.get(name), str)}


def _get_implementation(function: object) -> FunctionType | None:
    """Return the Python function that a call of `function` runs, without its decorators."""
    implementation = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    implementation = getattr(implementation, "__func__", implementation)
    return implementation if isinstance(implementation, FunctionType) else None


def _get_public_attributes(instance: object) -> dict[str, object]:
    """Return the attributes of `instance`, including its slots and those of its class. No property is evaluated."""
    return {
        name: getattr(instance, name, None) if isinstance(value, MemberDescriptorType) else value
        for name, value in inspect.getmembers_static(instance)
        if not name.startswith("_")
    }


def _find_assigned_names(code: CodeType) -> set[str]:
    """Return the outer variables and attributes that `code` assigns, except the attributes of its own local objects."""
    local_names = set(code.co_varnames[1:])  # The first is `self`.
    names = set()
    for previous, instruction in pairwise(_iter_instructions(code)):
        if instruction.opname == "STORE_ATTR":  # The previous instruction loads the object, perhaps after the value.
            owner = previous.argval[-1] if isinstance(previous.argval, tuple) else previous.argval
            if owner not in local_names:
                names.add(instruction.argval)
        elif instruction.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            names.add(instruction.argval)
    return names


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


def _select_constants(value: object) -> object:
    """Return `value` as JSON data, with None for every object that is not a string, a number or a container."""
    if isinstance(value, dict):
        return {name: _select_constants(item) for name, item in value.items() if isinstance(name, str)}
    if isinstance(value, tuple | list):
        return list(map(_select_constants, value))
    return value if isinstance(value, str | Real) else None

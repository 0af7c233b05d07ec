"""The check at load that hexp computes what the user's own object does, on fixed texts that are called probes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from hexp.errors import InputError
from hexp.models.classifier import Classifier
from hexp.progress import hide_progress
from hexp.text import Pair, Text

if TYPE_CHECKING:
    from torch import Tensor, nn

TEXT_PROBES = ("It was a fine, quiet day.", "Not a bad day at all, they said, if unwatchably long.")
"""Their lengths differ, so that one is padded when they share a batch."""
PAIR_PROBE = Pair("Not a bad day at all", "they said, if unwatchably long.")
WRAP_ADVICE = "Wrap it in a function from a list of texts to their scores, and load that."

_CPU_TOLERANCE = 1e-3
_GPU_TOLERANCE = 0.05
"""For log-probabilities in float32. On a GPU the user may have enabled TF32."""
_LOW_PRECISION_TOLERANCE = 0.1
"""For probabilities from 16-bit or quantized weights."""
_MIN_PROBABILITY = 1e-7

type Reference = Callable[[Text], np.ndarray]
"""Returns the outputs of the user's own object for one text, of shape (classes,)."""


@contextmanager
def wrap_probe_errors(name: str, advice: str = WRAP_ADVICE) -> Iterator[None]:
    """Convert any exception into an `InputError` with the model's `name`, the cause and `advice`."""
    try:
        with hide_progress():
            yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed on a probe text: {type(error).__name__}: {error}. {advice}") from error


def build_long_text(token_count: int) -> str:
    """Return a text of more than `token_count` words, and so of more tokens."""
    words = TEXT_PROBES[1].split()
    return " ".join(words[index % len(words)] for index in range(token_count + 1))


def build_long_pairs(long_text: str) -> list[Text]:
    """Return `long_text` as each side of a pair."""
    return [Pair(long_text, "So true."), Pair("So true.", long_text)]


def filter_encodable(model: Classifier, probes: Sequence[Text]) -> list[Text]:
    """Return the probes that the model's encoding accepts. It may reject pairs, or a text that it cannot truncate."""
    encodable = []
    for probe in probes:
        with suppress(InputError):
            model.encoding.build_rows(probe)
            encodable.append(probe)
    return encodable


def verify_outputs(model: Classifier, reference: Reference, probes: Sequence[Text], advice: str = WRAP_ADVICE) -> None:
    """Check that `model`, given all the probes at once, returns what `reference` does for each one alone.

    Args:
        model: A classifier with a torch module.
        reference: The user's own object.
        probes: The texts. A pair on which `reference` fails is skipped, since a model need not read pairs.
        advice: The last sentence of the error message if either model fails.

    Raises:
        InputError: The outputs differ, or either model fails.
    """
    from hexp.models.backends.torch_backend import use_evaluation_mode

    expected: dict[Text, np.ndarray] = {}
    with wrap_probe_errors(model.name, advice):
        for probe in filter_encodable(model, probes):
            try:
                with use_evaluation_mode(model.module), _check_embedding_indices(model.module):
                    expected[probe] = np.asarray(reference(probe), dtype=np.float64)
            except Exception:
                if isinstance(probe, str):
                    raise
        actual = model.compute_outputs(list(expected))
    for (probe, expected_row), actual_row in zip(expected.items(), actual):
        if not _are_outputs_close(model, actual_row, expected_row):
            raise InputError(
                f"hexp does not reproduce {model.name}: for {probe!r:.60} it returns {expected_row.round(4).tolist()}, "
                f"and hexp computes {actual_row.round(4).tolist()}. {WRAP_ADVICE}"
            )


@contextmanager
def _check_embedding_indices(module: nn.Module) -> Iterator[None]:
    """Raise `IndexError` before a lookup that is out of range, which would make a CUDA device unusable."""
    from torch import nn

    def check_indices(embedding: nn.Embedding, inputs: tuple[Tensor, ...]) -> None:
        if inputs and (inputs[0] >= embedding.num_embeddings).any():
            raise IndexError(f"an index exceeds the {embedding.num_embeddings:,} rows of an embedding")

    with ExitStack() as stack:
        for submodule in module.modules():
            if type(submodule) is nn.Embedding:  # A subclass may take other inputs than indices.
                stack.enter_context(submodule.register_forward_pre_hook(check_indices))
        yield


def _are_outputs_close(model: Classifier, actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    tolerance = _CPU_TOLERANCE if all(weight.is_cpu for weight in model.module.parameters()) else _GPU_TOLERANCE
    if model.is_low_precision:
        return np.allclose(actual, expected, rtol=_LOW_PRECISION_TOLERANCE, atol=_LOW_PRECISION_TOLERANCE)
    if model.output == "regression":
        return np.allclose(actual, expected, rtol=tolerance, atol=tolerance)
    # A saturated probability hides a difference that its logarithm shows.
    log_actual, log_expected = np.log(np.maximum([actual, expected], _MIN_PROBABILITY))
    return np.allclose(log_actual, log_expected, rtol=0, atol=tolerance)

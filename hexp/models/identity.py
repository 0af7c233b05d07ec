"""The identity of a model: the one check that a model is the one that produced a saved result.

A model whose weights can be read is identified by `Classifier.compute_hash`. A function is identified by its outputs
on the saved texts and on a few masked texts, and a service by those in its cache. Only a service with none of them
cached is called.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import compress
from typing import NamedTuple, cast

import numpy as np
from scipy.special import logit

from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.models.classifier import MULTI_LABEL_THRESHOLD, Classifier
from hexp.storage import compute_hash
from hexp.text import Text

_SAMPLE_SIZE = 8
"""The number of saved texts that are predicted again where the hashes are equal, or where calls cost money."""
_LEAVE_ONE_OUT_METHODS = ("loo", "he-loo")
"""Their score for a word is the decrease in the target's output when it is removed."""
_NOISE_SAMPLE_SIZE = 32
_NOISE_FACTOR = 4
"""A difference counts only if it is this many times the largest difference between repeated calls."""
_OUTPUT_TOLERANCE = 1e-5
_LOGIT_TOLERANCE = 0.005
_DEVICE_TOLERANCE = 0.02
"""For the logits of a torch module, which may have been computed on another device."""
_LOOSE_TOLERANCE = 0.03
"""For outputs in low precision, and where a model's noise cannot be measured."""


class ModelMismatchError(InputError):
    """A saved result was produced by another model."""


class _SavedPrediction(NamedTuple):
    text: Text
    label_index: int
    output: float
    predicted_labels: tuple[str, ...] | None = None


def check_same_model(
    model: Classifier,
    explanations: Iterable[Explanation],
    *,
    context: str,
    advice: str,
    outputs: np.ndarray | None = None,
    limits_calls: bool = False,
) -> None:
    """Check that `model` is the model that produced `explanations`.

    The hashes are compared where both exist, and so are the outputs on a sample of the texts, since a hash does not
    cover a module's code. Without hashes, the outputs on every text are compared. Unless `outputs` is given, so are a
    function's outputs on a few masked texts. The predicted classes are compared on the same texts as the outputs.

    Args:
        model: The current model.
        explanations: Saved explanations. They are iterated once and not retained.
        context: The start of the error message, such as ``Cannot resume runs/a``.
        advice: The last sentence of the error message.
        outputs: The model's outputs on the explanations' texts, of shape (explanations, classes), if the caller
            has them already.
        limits_calls: Compare only a sample of the texts, even without hashes.

    Raises:
        ModelMismatchError: The model is another one. The message says what differs.
    """
    if difference := _find_difference(model, explanations, outputs, limits_calls):
        raise ModelMismatchError(f"{context}: the model is not the one that was explained. {difference} {advice}")


def is_same_model(first: Explanation, second: Explanation) -> bool:
    """Return whether two explanations come from the same model, as far as their stored fields show.

    Args:
        first: An explanation.
        second: Another. If either has no `model_hash`, the models' names and revisions are compared, and for
            equal texts and targets their outputs too.
    """
    if first.model_hash and second.model_hash:
        return first.model_hash == second.model_hash
    if (first.model, first.revision, first.output) != (second.model, second.revision, second.output):
        return False
    if (first.text, first.target) != (second.text, second.target):
        return True
    return math.isclose(first.probability, second.probability, rel_tol=_LOOSE_TOLERANCE, abs_tol=_LOOSE_TOLERANCE)


def hash_predictions(model: Classifier, texts: Sequence[Text]) -> str:
    """Return a hash of the rounded outputs on `texts`, for a store that needs one string to identify a function."""
    return compute_hash(model.compute_outputs(texts).round(3).tolist())


def _find_difference(
    model: Classifier, explanations: Iterable[Explanation], outputs: np.ndarray | None, limits_calls: bool
) -> str | None:
    """Return a sentence on how `model` differs from the one that produced `explanations`, or None."""
    model_hash = model.compute_hash()
    all_hashed = model_hash is not None
    checks_masked_texts = model_hash is None and model.service is None and outputs is None
    predictions = []
    masked_predictions: list[_SavedPrediction] = []
    for explanation in explanations:
        if difference := _compare_metadata(model, model_hash, explanation):
            return difference
        all_hashed &= explanation.model_hash is not None
        label_index = model.labels.index(explanation.target)
        labels = explanation.predicted_labels if model.output == "multi-label" else (explanation.predicted,)
        predictions.append(_SavedPrediction(explanation.text, label_index, explanation.probability, labels))
        if checks_masked_texts and len(masked_predictions) < _SAMPLE_SIZE:
            masked_predictions += _iter_masked_predictions(model, explanation)
    if not predictions:
        return None
    predictions += masked_predictions
    if outputs is None and model.service is not None:
        cached = model.service.select_cached([prediction.text for prediction in predictions])
        predictions = [prediction for prediction in predictions if prediction.text in cached] or _sample(predictions)
    elif outputs is None and (all_hashed or limits_calls):
        predictions = _sample(predictions)
    if outputs is None:
        outputs = model.compute_outputs([prediction.text for prediction in predictions])
    return _compare_outputs(model, predictions, outputs) or _compare_decisions(model, predictions, outputs)


def _iter_masked_predictions(model: Classifier, explanation: Explanation) -> Iterator[_SavedPrediction]:
    """Yield the outputs on masked texts that `explanation` records, for a model whose rows are texts."""
    positions = np.arange(len(explanation.words))

    def build_prediction(dropped: np.ndarray, label: str, output: float) -> _SavedPrediction:
        encoded = model.encoding.encode(explanation.document)
        (text,) = encoded.build_masked_rows(dropped[None], "del", explanation.settings.get("replacement"))
        return _SavedPrediction(cast("Text", text), model.get_label_index(label), output)

    if flip := explanation.flip:
        yield build_prediction(np.isin(positions, flip.positions), flip.predicted, flip.probability)
    if enough := explanation.enough:
        fixed_positions = explanation.document.get_fixed_positions(explanation.settings.get("fixed"))
        is_kept = np.isin(positions, [*enough.positions, *fixed_positions])
        yield build_prediction(~is_kept, enough.predicted, enough.probability)
    if explanation.method in _LEAVE_ONE_OUT_METHODS:
        position = np.nanargmax(np.abs(explanation.word_scores))
        output = explanation.probability - explanation.word_scores[position]
        yield build_prediction(positions == position, explanation.target, output)


def _sample(predictions: list[_SavedPrediction]) -> list[_SavedPrediction]:
    return predictions[:: math.ceil(len(predictions) / _SAMPLE_SIZE)]


def _compare_metadata(model: Classifier, model_hash: str | None, explanation: Explanation) -> str | None:
    if explanation.target not in model.labels or explanation.class_count not in (None, len(model.labels)):
        return f"Its labels are {model.labels}, and {explanation.model} had others."
    if model_hash and explanation.model_hash:
        if model_hash == explanation.model_hash:
            return None
        return "Its weights, tokenizer, template, labels, windows, length limit or precision differ."
    if explanation.truncated:
        encoded = model.encoding.encode(explanation.document)
        if (set(encoded.seen) - set(encoded.tokenless_positions)) & set(explanation.truncated):
            return f"It reads words of {explanation.text!r:.60} that were truncated."
    return None


def _compare_outputs(model: Classifier, predictions: Sequence[_SavedPrediction], outputs: np.ndarray) -> str | None:
    """Describe the first output that differs from the saved one by more than rounding and noise."""
    saved = np.array([prediction.output for prediction in predictions])
    current = outputs[range(len(predictions)), [prediction.label_index for prediction in predictions]]
    tolerance = _LOOSE_TOLERANCE if model.is_low_precision else _OUTPUT_TOLERANCE
    differs = ~np.isclose(current, saved, rtol=tolerance, atol=tolerance)
    if model.output != "regression":
        logit_tolerance = _DEVICE_TOLERANCE if hasattr(model, "module") else _LOGIT_TOLERANCE
        differs &= ~np.isclose(logit(current), logit(saved), rtol=0, atol=logit_tolerance)
    elif hasattr(model, "module"):
        differs &= ~np.isclose(current, saved, rtol=0, atol=_DEVICE_TOLERANCE)
    if differs.any():
        differs &= np.abs(current - saved) > _NOISE_FACTOR * _measure_noise(model, predictions, outputs)
    if not differs.any():
        return None
    index = differs.argmax()
    text, label_index, *_ = predictions[index]
    return f"{text!r:.60} had {saved[index]:.4f} for {model.labels[label_index]!r}, and now has {current[index]:.4f}."


def _compare_decisions(model: Classifier, predictions: Sequence[_SavedPrediction], outputs: np.ndarray) -> str | None:
    """Describe the first text whose predicted classes differ, as they can with another decision threshold."""
    indices = [index for index, prediction in enumerate(predictions) if prediction.predicted_labels is not None]
    decisions = model.predict_classes([predictions[index].text for index in indices], outputs[indices])
    noise = cache(partial(_measure_noise, model, predictions, outputs))
    for index, is_predicted in zip(indices, decisions):
        saved_labels = list(predictions[index].predicted_labels or ())
        is_changed = is_predicted != np.isin(model.labels, saved_labels)
        if not is_changed.any():
            continue
        if model.decision_rule is None:  # Rounding or noise can reverse a near tie.
            changed_outputs = outputs[index, is_changed]
            if model.output == "multi-label":
                changed_outputs = np.append(changed_outputs, MULTI_LABEL_THRESHOLD)
            gap = np.ptp(changed_outputs)
            if gap <= _LOOSE_TOLERANCE or gap <= _NOISE_FACTOR * noise():
                continue
        labels = list(compress(model.labels, is_predicted))
        return f"{predictions[index].text!r:.60} had the prediction {saved_labels}, and now has {labels}."
    return None


def _measure_noise(model: Classifier, predictions: Sequence[_SavedPrediction], outputs: np.ndarray) -> float:
    """Return the largest change in `outputs` when texts are predicted again, one in each batch."""
    if model.service is None:
        compute_outputs: Callable[[list[Text]], np.ndarray] = model.compute_outputs
        call_count = _NOISE_SAMPLE_SIZE
    else:
        compute_outputs = model.service.request_outputs
        call_count = _SAMPLE_SIZE
    indices = [number % len(predictions) for number in range(call_count)]
    return max(np.abs(compute_outputs([predictions[index].text])[0] - outputs[index]).max() for index in indices)

"""`Classifier`: an encoding, a back end and the class names."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hexp.errors import InputError, check_choice, check_integer, warn_user
from hexp.models.backends.base import Backend, PendingOutputs
from hexp.models.backends.service import ServiceBackend
from hexp.models.encodings.base import Encoding, Row
from hexp.models.hashing import ModelHasher
from hexp.progress import ProgressCallback, ignore_progress, show_progress
from hexp.storage import compute_hash
from hexp.text import Text, escape_surrogates, to_list, validate_text

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedTokenizerBase

    from hexp.models.backends.torch_backend import TorchBackend

OUTPUTS = ("single-label", "multi-label", "regression")
_MASK_UNAVAILABLE_REASONS = {
    "pad": "has no pad token",
    "zero": "does not expose its embeddings",
    "pad-hidden": "is not a BERT-like encoder",
}
MASKS = ("del", *_MASK_UNAVAILABLE_REASONS)
MULTI_LABEL_THRESHOLD = 0.5

type DecisionRule = Callable[[Sequence[Text]], np.ndarray]
"""Maps texts to booleans of shape (texts, classes), true for each predicted class."""


class UnseenWords(UserWarning):
    """A text is longer than the model reads."""


class Classifier:
    """A text classifier, as `hexp.load` and `hexp.train` return it.

    Attributes:
        encoding: Turns texts and masks into rows.
        backend: Computes the outputs for rows.
        name: The model's name in tables and views.
        labels: The class names, in column order.
        output: ``single-label`` (a softmax), ``multi-label`` (a sigmoid for each class) or ``regression``.
        revision: The commit of a model from the hub.
        metadata: The content of ``hexp.json``, for a model from `hexp.train`.
        decision_rule: An estimator's own ``predict``. It is None where the outputs alone decide the class.
    """

    def __init__(
        self, encoding: Encoding, backend: Backend[Any], name: str, labels: Iterable[object], output: str
    ) -> None:
        check_choice("output", output, OUTPUTS)
        self.encoding = encoding
        self.backend = backend
        self.name = name
        self.output = output
        self.labels = [escape_surrogates(str(label)) for label in to_list(labels, "labels")]
        if not self.labels or len(set(self.labels)) < len(self.labels):
            raise InputError(f"`labels` must be distinct class names, got {self.labels}.")
        self.revision: str | None = None
        self.metadata: dict[str, Any] = {}
        self.decision_rule: DecisionRule | None = None
        self._hasher = ModelHasher()

    @property
    def module(self) -> nn.Module:
        """The torch module. A function or estimator has no such attribute."""
        return self.backend.module  # type: ignore[attr-defined]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """A copy of the Hugging Face tokenizer. Only a model that was loaded with one has this attribute."""
        return self.encoding.tokenizer  # type: ignore[attr-defined]

    @property
    def function(self) -> Callable[[list[Text]], object]:
        """The function that scores texts. A torch module has no such attribute."""
        return self.backend.function  # type: ignore[attr-defined]

    @property
    def service(self) -> ServiceBackend | None:
        """The back end, if the model was loaded with `retries` or `cache`."""
        return self.backend if isinstance(self.backend, ServiceBackend) else None

    @property
    def is_low_precision(self) -> bool:
        """Whether the model is 16-bit or quantized, so that its outputs vary with the other rows of a batch."""
        if not hasattr(self, "module"):
            return False
        return (
            self.backend.precision != "float32"
            or any("quantized" in type(submodule).__module__ for submodule in self.module.modules())
            or not all(weight.is_floating_point() for weight in self.module.parameters())
        )

    @property
    def masks(self) -> tuple[str, ...]:
        """The mask modes that work without a replacement string, the default first."""
        return tuple(mask for mask in self.encoding.masks if mask in self.backend.masks)

    @property
    def batch_size(self) -> int:
        """The maximum number of rows in a batch."""
        return self.backend.batch_size

    @batch_size.setter
    def batch_size(self, row_count: int) -> None:
        check_integer("batch_size", row_count)
        self.backend.batch_size = row_count

    @property
    def recipe(self) -> dict[str, Any]:
        """The training settings of a model from `hexp.train`."""
        return self.metadata.get("recipe", {})

    @property
    def history(self) -> list[dict[str, float]]:
        """The losses and validation accuracy after each epoch of training."""
        return self.metadata.get("history", [])

    def hash_weights(self) -> str | None:
        """Read every weight, and return the hash that file headers store. It is None without a torch module."""
        if not hasattr(self, "module"):
            return None
        self._hasher.forget_weights()
        return self._hasher.hash_weights(self.module, cast("TorchBackend", self.backend).requested_precision)

    def compute_hash(self) -> str | None:
        """Return a hash of the weights, tokenizer, template, labels, windows, length limit and precision.

        Returns:
            The hash, which does not depend on the device or on `name`. It is None without a torch module:
            `hexp.models.identity` identifies such a model by its outputs.
        """
        return self.backend.compute_once(self._compute_hash) if hasattr(self, "module") else None

    def _compute_hash(self) -> str:
        weights_hash = self._hasher.hash_weights(self.module, "float32")
        encoding_hash = self._hasher.hash_encoding(self.encoding)
        return compute_hash([weights_hash, encoding_hash, self.labels, self.output, self.backend.precision])

    def predict(self, texts: Iterable[Text]) -> np.ndarray:
        """Compute the model's outputs.

        Args:
            texts: Strings, or pairs of strings.

        Returns:
            Probabilities, or a regression head's values, of shape (texts, classes).

        Raises:
            InputError: A text is invalid, or the model's output is not one finite score for each class.

        Warns:
            UnseenWords: A text is longer than the model reads.
        """
        validated_texts = _validate_texts(texts)
        truncated = [index for index, text in enumerate(validated_texts) if self.encoding.is_truncated(text)]
        if truncated:
            warn_user(
                f"{self.name} does not read all of {len(truncated):,} of the {len(validated_texts):,} texts, first at "
                f"index {truncated[0]}. Their outputs are those of the truncated texts. A transformer reads a whole "
                "text if it is loaded with windows='mean'.",
                UnseenWords,
            )
        return self.compute_outputs(validated_texts)

    def compute_outputs(self, texts: Iterable[Text]) -> np.ndarray:
        """Return what `predict` does for `texts`, without its warning on truncation."""
        rows_by_text = [self.encoding.build_rows(text) for text in _validate_texts(texts)]
        if not rows_by_text:
            return np.empty((0, len(self.labels)))
        self.backend.refresh()
        row_ends = np.cumsum([len(rows) for rows in rows_by_text])
        with show_progress("predicting", row_ends[-1], "text") as advance:
            outputs = self.run([row for rows in rows_by_text for row in rows], advance)
        return np.vstack([self.reduce(text_outputs[None]) for text_outputs in np.split(outputs, row_ends[:-1])])

    def predict_classes(self, texts: Sequence[Text], outputs: np.ndarray) -> np.ndarray:
        """Decide the predicted classes as the user's model does.

        Args:
            texts: The texts. They are read only if there is a `decision_rule`.
            outputs: The outputs for `texts`, of shape (texts, classes).

        Returns:
            Booleans of shape (texts, classes). A row has one true value, or any number for a multi-label model.
        """
        if self.decision_rule is not None and len(outputs):
            return self.decision_rule(texts)
        if self.output == "multi-label":
            return outputs > MULTI_LABEL_THRESHOLD
        return outputs.argmax(axis=1, keepdims=True) == np.arange(len(self.labels))

    def run(self, rows: Sequence[Row], advance: ProgressCallback = ignore_progress) -> np.ndarray:
        """Evaluate model inputs on the back end.

        Args:
            rows: Strings or arrays of token ids, as the encoding builds them.
            advance: A progress callback, which receives the number of rows in each finished batch.

        Returns:
            The raw outputs, of shape (rows, width), which `reduce` turns into one score for each class.

        Raises:
            InputError: An output is not finite.
        """
        return self._check_finite(self.backend.run(rows, advance))

    def submit(self, rows: Sequence[Row]) -> PendingOutputs:
        """Start to evaluate `rows`, and return a function that waits for what `run` would return or raise."""
        wait_for_outputs = self.backend.submit(rows)
        return lambda: self._check_finite(wait_for_outputs())

    def _check_finite(self, outputs: np.ndarray) -> np.ndarray:
        if not np.isfinite(outputs).all():
            raise InputError(
                f"{self.name} returned NaN or infinity. It must return finite numbers for every input, even the empty "
                "text. To substitute a word for each removed word, pass `replacement`."
            )
        return outputs

    def reduce(self, outputs: np.ndarray) -> np.ndarray:
        """Reduce outputs of `run`, of shape (masks, rows per mask, width), to shape (masks, classes).

        Raises:
            InputError: `outputs` does not reduce to one column for each of `labels`.
        """
        reduced = self.encoding.reduce(outputs)
        if reduced.shape[1:] != (len(self.labels),):
            raise InputError(
                f"{self.name} returned shape {reduced.shape}, but a classifier with labels={self.labels} returns "
                f"(texts, {len(self.labels)})."
            )
        return reduced

    def get_label_index(self, label: object) -> int:
        """Return the column of a class.

        Args:
            label: The class's name, in any case, or its index.

        Raises:
            InputError: No class matches, or an integer is the index of one class and the name of another.
        """
        name = str(label)
        if isinstance(label, Integral) and not isinstance(label, bool) and 0 <= int(label) < len(self.labels):
            if name in self.labels and name != self.labels[int(label)]:
                raise InputError(
                    f"The class {name} is ambiguous: it is the name of one class, and the index of the class "
                    f"{self.labels[int(label)]!r}. Pass the name as a string."
                )
            return int(label)
        if name in self.labels:
            return self.labels.index(name)
        matches = [index for index, other in enumerate(self.labels) if other.casefold() == name.strip().casefold()]
        if len(matches) != 1:
            raise InputError(f"The model has no class {label!r}. Its labels are {self.labels}.")
        return matches[0]

    def choose_mask(self, mask: str | None, replacement: str | None) -> str:
        """Return the mask mode to use.

        Args:
            mask: The requested mode, or None for the model's default.
            replacement: A word to use instead of the pad token.

        Raises:
            InputError: The model does not support `mask`, or `replacement` is invalid or conflicts with it.
        """
        if replacement is not None:
            if not isinstance(replacement, str) or not replacement.strip():
                raise InputError(f"`replacement` must be a word, got {replacement!r}. To delete words, use mask='del'.")
            if mask not in (None, "pad"):
                raise InputError(f"`replacement` requires mask='pad', got mask={mask!r}.")
            return "pad"
        if mask is None:
            return self.masks[0]
        check_choice("mask", mask, MASKS)
        if mask not in self.masks:
            raise InputError(
                f"The mask {mask!r} cannot be used: {self.name} {_MASK_UNAVAILABLE_REASONS[mask]}. Use the mask 'del', "
                "or 'pad' with a replacement= string."
            )
        return mask

    def __repr__(self) -> str:
        self.backend.refresh()
        path = f" ({self.backend.path})" if self.backend.path else ""
        return f"<Classifier {self.name}: {', '.join(self.labels)}{path}>"


def _validate_texts(texts: Iterable[Text]) -> list[Text]:
    return [validate_text(text, allow_empty=True) for text in to_list(texts, "texts")]


def check_model(model: object) -> None:
    """Raise `InputError` unless `model` is a `Classifier`."""
    if not isinstance(model, Classifier):
        raise InputError(f"`model` is a {type(model).__name__}. Wrap it first: hexp.load(model, ...).")

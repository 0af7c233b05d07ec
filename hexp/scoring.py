"""The `Scorer`, which turns masks over a text's words into model outputs, and the class margin of such outputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import batched, chain
from typing import Self, cast

import numpy as np
from xxhash import xxh3_128_digest

from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.models.classifier import Classifier
from hexp.models.encodings.base import Row
from hexp.models.encodings.strings import delete_words
from hexp.progress import ProgressCallback, ignore_progress
from hexp.reasons import Positions
from hexp.text import Document, Text, get_segments

type OutputCache = dict[bytes, bytes]
"""One model's float64 outputs by the hash of an input row. Scorers of the same text can share one."""
type RowRunner = Callable[[Sequence[Row], ProgressCallback], np.ndarray]
"""`Classifier.run`, or a replacement that batches the rows of several texts."""

MAX_MASK_ELEMENTS = 20_000_000
"""A method that needs many masks of a long text builds them in chunks of about this many booleans."""
_MAX_CHARACTERS_PER_REQUEST = 3_000_000
"""Masked texts are built in chunks of about this total length, which bounds memory."""
_MAX_ZERO_PROBABILITY = 5e-4
"""The largest probability that an output of exactly 0 stands for: half of the last digit, at three decimals."""


def pack_masks(kept: np.ndarray) -> list[bytes]:
    """Return a hashable key for each row of `kept`, a boolean array of shape (masks, words)."""
    return _split_into_bytes(np.packbits(kept, axis=1))


def _split_into_bytes(matrix: np.ndarray) -> list[bytes]:
    """Return the bytes of each row. They are several times faster to store and to join than small arrays."""
    return np.ascontiguousarray(matrix).view(f"V{matrix.shape[1] * matrix.itemsize}").ravel().tolist()


def _gather_outputs(cache: OutputCache, keys: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(map(cache.__getitem__, keys)))


def split_into_chunks[T](items: Sequence[T], max_size: int) -> list[Sequence[T]]:
    """Slice `items`. Unlike with `itertools.batched`, the time does not grow with `max_size`, which is at least 1."""
    size = max(1, max_size)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _hash_rows(rows: Sequence[Row]) -> list[bytes]:
    return [xxh3_128_digest(row.tobytes("F") if isinstance(row, np.ndarray) else _encode_text(row)) for row in rows]


def _encode_text(text: Text) -> bytes:
    return b"\xff".join(map(str.encode, get_segments(text)))  # The separator never occurs in UTF-8.


class Scorer:
    """Evaluates a model on one text with some of its words masked.

    A mask is a boolean array that is True for each kept word (a coalition). Parameters that hold masks are named
    `kept`, since `mask` names the mode in which a word is removed. A mask covers only the words that the model reads,
    which have the indices 0 to ``word_count - 1``. The model's encoding turns it into one or more rows: strings, or
    arrays of token ids. Outputs are cached by mask, so a repeated mask builds no rows, and by row, so masks that give
    the same rows share one model call.

    Args:
        model: The classifier.
        document: The text and its words.
        target: The class to score, by name or index. The default is the model's prediction for the whole text.
        mask: The default mask mode, such as ``pad`` or ``del``.
        replacement: The string that replaces a word in the mode ``pad``.
        cache: Outputs of the same model that are already known. New outputs are added to it.
        run: The function that evaluates new rows. The default is ``model.run``.
        max_calls: The limit on `calls`.
        seen: The positions of the words to score, as an earlier explanation recorded them.
        fixed: ``first`` or ``second``: a text of the pair that is never masked, and whose words are not scored.
        gold: The text's true class, if it has exactly one.

    Attributes:
        positions: The position in `document` of each word that the model reads.
        word_count: The number of those words.
        boundary: The index of the first word of a pair's second text, or None unless the model reads both texts.
        encoded: The text as the model's encoding prepared it.
        advance: The progress callback. It receives the number of rows that have just been evaluated.

    Raises:
        InputError: An argument does not suit the model, or the model reads no word of the text.
    """

    def __init__(
        self,
        model: Classifier,
        document: Document,
        *,
        target: str | int | None = None,
        mask: str | None = None,
        replacement: str | None = None,
        cache: OutputCache | None = None,
        run: RowRunner | None = None,
        max_calls: int | None = None,
        seen: Sequence[int] | None = None,
        fixed: str | None = None,
        gold: str | None = None,
    ) -> None:
        self.gold = gold
        self.model = model
        self.document = document
        self.mask = model.choose_mask(mask, replacement)
        self.replacement = replacement
        self.encoded = model.encoding.encode(document)
        self.positions = self._select_positions(seen, fixed)
        self.word_count = len(self.positions)
        self.boundary = None
        if document.boundary is not None and self.positions[0] < document.boundary <= self.positions[-1]:
            self.boundary = int(np.searchsorted(self.positions, document.boundary))
        self.advance: ProgressCallback = ignore_progress
        if run is None:
            model.backend.refresh()
        self._run = run or model.run
        self._target = None if target is None else model.get_label_index(target)
        self._max_calls = max_calls
        self._max_masks_per_request = _MAX_CHARACTERS_PER_REQUEST // sum(map(len, get_segments(document.text)))
        self._row_cache: OutputCache = {} if cache is None else cache
        self._mask_caches: dict[str, OutputCache] = {}
        self._requested_inputs: set[bytes] = set()
        self._original_outputs: np.ndarray | None = None

    def _select_positions(self, seen: Sequence[int] | None, fixed: str | None) -> np.ndarray:
        readable = set(self.encoded.seen.tolist()).difference(self.document.get_fixed_positions(fixed))
        with_tokens = readable.difference(self.encoded.tokenless_positions)
        if not with_tokens:
            raise InputError("The model's tokenizer drops every word of this text.")
        if seen is None:
            return np.array(sorted(readable))
        # A stored explanation may count a word without tokens as unseen.
        if not with_tokens <= set(seen) <= readable:
            raise InputError(f"{self.model.name} reads other words of this text than the model that was explained.")
        return np.array(seen)

    @classmethod
    def from_explanation(cls, model: Classifier, explanation: Explanation) -> Self:
        """Create a scorer with the words, target, mask mode and replacement of `explanation`."""
        return cls(
            model,
            explanation.document,
            target=explanation.target,
            mask=explanation.settings.get("mask"),
            replacement=explanation.settings.get("replacement"),
            seen=explanation.seen,
            fixed=explanation.settings.get("fixed"),
        )

    @property
    def calls(self) -> int:
        """The number of distinct masked texts requested, including those that a shared cache already had."""
        return len(self._requested_inputs)

    @property
    def words(self) -> list[str]:
        """The words that the model reads."""
        return [self.document.words[position] for position in self.positions]

    @property
    def original_outputs(self) -> np.ndarray:
        """The outputs for the unmasked text, of shape (classes,)."""
        if self._original_outputs is None:
            self._original_outputs = self._evaluate_masks(np.ones((1, self.word_count), dtype=bool), self.mask)[0]
        return self._original_outputs

    @cached_property
    def predicted_classes(self) -> np.ndarray:
        """Whether the model predicts each class for the unmasked text, of shape (classes,)."""
        return self.model.predict_classes([self.document.text], self.original_outputs[None])[0]

    @cached_property
    def predicted(self) -> int:
        """The index of the predicted class. For a multi-label model, that of the label with the highest output."""
        if self.model.output == "multi-label":
            return int(self.original_outputs.argmax())
        return int(self.predicted_classes.argmax())

    @property
    def target(self) -> int:
        """The index of the class that is scored."""
        return self.predicted if self._target is None else self._target

    @property
    def probability(self) -> float:
        """The target's output for the unmasked text."""
        return float(self.original_outputs[self.target])

    def to_scorer_indices(self, positions: Sequence[int]) -> Positions:
        """Convert `positions` in the document, as an `Explanation` has them, to this scorer's word indices."""
        return tuple(np.searchsorted(self.positions, positions).tolist())

    def build_membership_matrix(self, groups: Iterable[Iterable[int]]) -> np.ndarray:
        """Return booleans of shape (groups, word_count) that are True at the word indices in `groups`."""
        word_lists = [tuple(group) for group in groups]
        membership = np.zeros((len(word_lists), self.word_count), dtype=bool)
        rows = np.arange(len(word_lists)).repeat([len(words) for words in word_lists])
        membership[rows, np.fromiter(chain.from_iterable(word_lists), dtype=int)] = True
        return membership

    def compute_outputs(self, kept: np.ndarray, mask: str | None = None) -> np.ndarray:
        """Evaluate the model on masked texts.

        Args:
            kept: Booleans of shape (masks, word_count).
            mask: A mask mode that overrides the scorer's.

        Returns:
            The outputs, of shape (masks, classes).

        Raises:
            InputError: The model does not support `mask`, or `max_calls` is exceeded.
        """
        if self._original_outputs is not None:
            return self._evaluate_masks(kept, mask or self.mask)
        # The unmasked text joins the first request, so that it needs no batch of its own.
        outputs = self._evaluate_masks(np.vstack([np.ones(self.word_count, dtype=bool), kept]), mask or self.mask)
        self._original_outputs = outputs[0].copy()
        return outputs[1:]

    def score_kept(self, kept: np.ndarray, mask: str | None = None) -> np.ndarray:
        """Return the target's column of ``compute_outputs(kept, mask)``, of shape (masks,)."""
        return self.compute_outputs(kept, mask)[:, self.target]

    def score_dropped(self, groups: Iterable[Iterable[int]], mask: str | None = None) -> np.ndarray:
        """Return the target's output with each of `groups`, a list of word indices, masked, of shape (groups,)."""
        return self.score_kept(~self.build_membership_matrix(groups), mask)

    def score_reordered(self, orders: Iterable[np.ndarray]) -> np.ndarray:
        """Return the target's output for each of `orders`, a permutation of the word indices, of shape (orders,)."""
        scored_indices = np.searchsorted(self.encoded.seen, self.positions)
        rows: list[Row] = []
        for order in orders:
            full_order = np.arange(len(self.encoded.seen))
            full_order[scored_indices] = scored_indices[order]
            rows += self.encoded.build_reordered_rows(full_order)
        return self._evaluate_rows(rows)[:, self.target]

    def predict_classes(self, kept: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Return whether the model predicts each class, for masks and their `outputs` of shape (masks, classes)."""
        # Only a model whose rows are texts has a decision rule.
        rows = [] if self.model.decision_rule is None else self._build_rows(kept, self.mask)
        return self.model.predict_classes(cast("Sequence[Text]", rows), outputs)

    def changes_when_retyped(self, kept: np.ndarray) -> bool:
        """Return whether deleting words from the string gives another model input than the mask `kept` does.

        A tokenizer can encode a word differently at the start of a text, and truncated words can come into range.
        """
        retyped_rows = self.model.encoding.build_rows(self._retype(kept))
        return _hash_rows(retyped_rows) != _hash_rows(self._build_rows(kept[None], "del"))

    def evaluate_retyped(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the predicted classes for the string with only the `kept` words, in one call."""
        text = self._retype(kept)
        rows = self.model.encoding.build_rows(text)
        outputs = self._evaluate_rows(rows, rows_per_mask=len(rows))
        return outputs[0], self.model.predict_classes([text], outputs)[0]

    def repeat_original_call(self) -> np.ndarray:
        """Evaluate the unmasked text again, past the caches and `calls`. Returns shape (1, classes)."""
        rows = self._build_rows(np.ones((1, self.word_count), dtype=bool), self.mask)
        return self.model.reduce(self._run(rows, self.advance)[None])

    def _retype(self, kept: np.ndarray) -> Text:
        return delete_words(self.document, np.flatnonzero(self._find_dropped(kept[None])[0]).tolist())

    def _get_replacement(self, mask: str) -> str | None:
        return self.replacement if mask == "pad" else None

    def _evaluate_masks(self, kept: np.ndarray, mask: str) -> np.ndarray:
        if mask not in self._mask_caches:
            self.model.choose_mask(mask, self._get_replacement(mask))  # Raises if the mode is unsupported.
            self._mask_caches[mask] = {}
        mask_cache = self._mask_caches[mask]
        keys = pack_masks(kept)
        new_masks = {key: index for index, key in enumerate(keys) if key not in mask_cache}
        for new_keys in split_into_chunks(list(new_masks), self._max_masks_per_request):
            rows = self._build_rows(kept.take([new_masks[key] for key in new_keys], axis=0), mask)
            mask_cache.update(zip(new_keys, _split_into_bytes(self._evaluate_rows(rows))))
        return _gather_outputs(mask_cache, keys).reshape(len(keys), len(self.model.labels))

    def _find_dropped(self, kept: np.ndarray) -> np.ndarray:
        dropped = ~kept
        if self.word_count < len(self.document.words):  # A word that the model does not read is never dropped.
            dropped = np.zeros((len(kept), len(self.document.words)), dtype=bool)
            dropped[:, self.positions] = ~kept
        return dropped

    def _build_rows(self, kept: np.ndarray, mask: str) -> Sequence[Row]:
        return self.encoded.build_masked_rows(self._find_dropped(kept), mask, self._get_replacement(mask))

    def _evaluate_rows(self, rows: Sequence[Row], rows_per_mask: int | None = None) -> np.ndarray:
        """Return the outputs of shape (masks, classes), for `rows_per_mask` consecutive rows of each mask."""
        rows_per_mask = rows_per_mask or self.encoded.rows_per_mask
        keys = _hash_rows(rows)
        self._requested_inputs.update(keys if rows_per_mask == 1 else map(b"".join, batched(keys, rows_per_mask)))
        if self._max_calls is not None and self.calls > self._max_calls:
            raise InputError(
                f"This text needs more than the limit of {self._max_calls:,} model calls. Use he-fast with a `budget`, "
                "or raise `max_calls`."
            )
        if new_rows := {key: row for key, row in zip(keys, rows) if key not in self._row_cache}:
            new_outputs = self._run(list(new_rows.values()), self.advance).astype(float, copy=False)
            self._row_cache.update(zip(new_rows, _split_into_bytes(new_outputs)))
        outputs = _gather_outputs(self._row_cache, keys)
        return self.model.reduce(outputs.reshape(len(keys) // rows_per_mask, rows_per_mask, -1))


def compute_class_margins(
    scores: np.ndarray, class_index: int, *, multi_label: bool = False, log: bool = False
) -> np.ndarray:
    """Compute by how much a class exceeds the highest-scoring other class.

    Args:
        scores: Probabilities or logits of shape (rows, classes).
        class_index: The class.
        multi_label: The columns are independent probabilities, so the alternative to p is 1 - p.
        log: Return the difference of the logarithms, as `compute_log_ratios` does.

    Returns:
        The margins, of shape (rows,). A margin is negative where the alternative wins.

    >>> compute_class_margins(np.array([[0.5, 0.25, 0.25], [0.25, 0.0, 0.75]]), 0).tolist()
    [0.25, -0.5]
    """
    class_scores = scores[:, class_index]
    other_scores = 1 - class_scores if multi_label else np.delete(scores, class_index, axis=1).max(axis=1)
    return compute_log_ratios(class_scores, other_scores) if log else class_scores - other_scores


def compute_log_ratios(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the logarithm of `numerators` over `denominators`, two arrays of probabilities of equal shape.

    Models that round their outputs return exact zeros. A zero counts as half of the smallest positive value in either
    array, and at most as 0.0005.
    """
    probabilities = np.array([numerators, denominators])
    is_positive = probabilities > 0
    zero_substitute = probabilities[is_positive].min(initial=2 * _MAX_ZERO_PROBABILITY) / 2
    logs = np.log(np.where(is_positive, probabilities, zero_substitute))
    return logs[0] - logs[1]

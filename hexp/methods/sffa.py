"""SFFA (Babiker et al. 2023): attributions and a hierarchy, read from the embeddings of a model trained for it.

The functions import torch when they are called, because the registry imports this module for every model.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from hexp.errors import InputError
from hexp.explanation import Group
from hexp.methods.attribution import Attribution, find_first_maximum, make_span
from hexp.models.classifier import Classifier
from hexp.models.encodings.base import TokenRow
from hexp.models.encodings.tokens import EncodedTokens
from hexp.scoring import Scorer
from hexp.text import Text, to_list, validate_text

if TYPE_CHECKING:
    from hexp.models.backends.torch_backend import TorchBackend

_MIN_NORM = 1e-30


def _check_trained(model: Classifier, *, require_sffa_loss: bool) -> None:
    if not model.recipe or (require_sffa_loss and not model.recipe["sffa"]):
        raise InputError(
            f"sffa needs a model trained with its loss, hexp.train(..., sffa=True), and {model.name} was not. "
            "he-fast works on any classifier."
        )


def _get_backend(model: Classifier, *, require_sffa_loss: bool = False) -> TorchBackend:
    """Return the back end of a model that `hexp.train` made."""
    _check_trained(model, require_sffa_loss=require_sffa_loss)
    return cast("TorchBackend", model.backend)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(_MIN_NORM)


def _build_rows(model: Classifier, texts: Iterable[Text]) -> list[TokenRow]:
    rows = [model.encoding.build_rows(validate_text(text))[0] for text in to_list(texts, "texts")]
    return cast("list[TokenRow]", rows)


def compute_class_vectors(model: Classifier, centre: bool = True) -> np.ndarray:
    """Return the output layer's weights W as unit vectors, of shape (classes, width).

    Args:
        model: A model from `hexp.train`.
        centre: Subtract the mean over the classes. It cancels in the softmax, so it supports no class.

    Raises:
        InputError: `model` is not from `hexp.train`.
    """
    weights = _get_backend(model).head.weight.detach().cpu().double().numpy()
    return _normalize(weights - weights.mean(axis=0) if centre else weights)


def compute_text_vectors(model: Classifier, texts: Iterable[Text]) -> np.ndarray:
    """Return the sentence vectors of Equation 2 as unit vectors, of shape (texts, width).

    Raises:
        InputError: `model` is not from `hexp.train`, or a text is invalid.
    """
    import torch

    from hexp.training.loss import compute_segment_means, compute_sffa_vectors

    backend = _get_backend(model)
    batch = backend.collate(_build_rows(model, texts))
    with backend.evaluation_mode(), torch.inference_mode():
        segment_means = compute_segment_means(compute_sffa_vectors(model, batch), batch)
    return _normalize(segment_means.sum(1).cpu().double().numpy())


def _compute_word_vectors(scorer: Scorer) -> np.ndarray:
    """Return each word's mean token vector (Equation 1), less the other text's mean in a pair: shape (words, width)."""
    import torch

    from hexp.training.loss import compute_sffa_vectors

    encoded = scorer.encoded
    if not isinstance(encoded, EncodedTokens):
        raise InputError("sffa cannot explain a text that spans several `windows`. he-fast can.")
    backend = _get_backend(scorer.model)
    with backend.evaluation_mode(), torch.inference_mode():
        token_vectors = compute_sffa_vectors(scorer.model, backend.collate([encoded.row]))[0].cpu().double()
    coverage = torch.from_numpy(encoded.get_token_coverage()).double()
    vectors = (coverage @ token_vectors / coverage.sum(1, keepdim=True).clamp(min=1)).numpy()
    if scorer.boundary is None:
        return vectors
    first, second = np.split(vectors, [scorer.boundary])
    return np.vstack([first - second.mean(axis=0), second - first.mean(axis=0)])


def _compute_span_norms(prefix_sums: np.ndarray) -> np.ndarray:
    """Return the norm of ``prefix_sums[stop] - prefix_sums[start]`` at [start, stop]."""
    import torch

    # NumPy's BLAS threads would compete with those that torch has just used.
    vectors = torch.from_numpy(prefix_sums)
    gram = (vectors @ vectors.T).numpy()
    squared_norms = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    return np.sqrt(squared_norms.clip(_MIN_NORM))


def _split_top_down(span_scores: np.ndarray, boundary: int | None) -> Iterator[tuple[int, int, int, float]]:
    """Run Algorithm 1: cut each span where Equation 6 is smallest. Yields (start, cut, stop, interaction)."""
    word_count = len(span_scores) - 1
    pending_spans = deque([(0, word_count)])
    while pending_spans:
        start, stop = pending_spans.popleft()
        if stop - start < 2:
            continue
        interactions = np.abs(span_scores[start, start + 1 : stop] - span_scores[start + 1 : stop, stop])
        if boundary is not None and stop - start == word_count:
            cut = boundary
        else:
            cut = start + 1 + find_first_maximum(-interactions)
        yield start, cut, stop, float(interactions[cut - start - 1])
        pending_spans += [(start, cut), (cut, stop)]


def explain_sffa(
    scorer: Scorer, rng: np.random.Generator, *, tree: bool = True, centre: bool = True, force: bool = False
) -> Attribution:
    """Score words and spans by the cosine of their mean vector with the target's class vector (Equations 4 and 5).

    Args:
        scorer: The text's scorer.
        rng: Unused.
        tree: Whether to build the hierarchy of spans. A pair is cut at its boundary first.
        centre: See `compute_class_vectors`. The paper does not center.
        force: Accept a model that was trained without the SFFA loss, for an ablation.

    Raises:
        InputError: The model was not trained with the SFFA loss.
    """
    model = scorer.model
    _check_trained(model, require_sffa_loss=not force)
    target = scorer.target
    class_vectors = compute_class_vectors(model, centre)
    # A span's vector is a difference of two prefix sums, and so is its projection on a class vector.
    prefix_sums = np.vstack([np.zeros(class_vectors.shape[1]), _compute_word_vectors(scorer)]).cumsum(axis=0)
    projections = prefix_sums @ class_vectors.T
    # span_scores[start, stop] is the cosine of the span's vector with the target's class vector.
    span_scores = (projections[:, target] - projections[:, target, None]) / _compute_span_norms(prefix_sums)

    def predict_span_label(start: int, stop: int) -> str:
        return model.labels[(projections[stop] - projections[start]).argmax()]

    groups = [
        Group(
            positions=make_span(start, stop),
            score=float(span_scores[start, stop]),
            children=(make_span(start, cut), make_span(cut, stop)),
            interaction=interaction,
            label=predict_span_label(start, stop),
        )
        for start, cut, stop, interaction in (_split_top_down(span_scores, scorer.boundary) if tree else ())
    ]
    if groups and scorer.boundary is not None:  # A whole pair's vector is the sum of its two texts' means.
        cosines = class_vectors @ compute_text_vectors(model, [scorer.document.text])[0]
        groups[0] = replace(groups[0], score=float(cosines[target]), label=model.labels[cosines.argmax()])
    word_labels = [predict_span_label(word, word + 1) for word in range(scorer.word_count)]
    return Attribution(span_scores.diagonal(1), groups[::-1], word_labels=word_labels)


def compute_word_scores(model: Classifier, texts: Iterable[Text]) -> list[np.ndarray]:
    """Compute Equation 4 for many texts in batches, each for its predicted class.

    Args:
        model: A ``cnn``, ``attbilstm`` or ``decomposable-attention`` network that was trained with the SFFA loss.
        texts: Strings or pairs.

    Returns:
        For each text, the scores of the words that the network reads.

    Raises:
        InputError: `model` is another kind of model, or a text is invalid.
    """
    import torch

    from hexp.models.backends.network import NetworkBackend
    from hexp.training.loss import compute_segment_means

    backend = _get_backend(model, require_sffa_loss=True)
    if not isinstance(backend, NetworkBackend):
        raise InputError(f"compute_word_scores does not support the transformer {model.name}. Use hexp.explain_many.")
    rows = _build_rows(model, texts)
    scores: dict[int, np.ndarray] = {}
    with backend.evaluation_mode(), torch.inference_mode():
        class_vectors = torch.from_numpy(compute_class_vectors(model)).to(backend.head.weight)
        for indices in backend.iter_batches(rows):
            batch = backend.collate([rows[index] for index in indices])
            vectors = backend.module.embed(batch)
            predicted = backend.head(backend.module.encode(vectors, batch)).argmax(1)
            if (batch.segment_indices == 1).any():  # In a pair, subtract the other text's mean from each token.
                is_other_segment = batch.segment_indices[..., None] == batch.segment_indices.new_tensor([1, 0])
                vectors = vectors - is_other_segment.float() @ compute_segment_means(vectors, batch)
            cosines = (vectors @ class_vectors[predicted, :, None])[..., 0] / vectors.norm(dim=-1).clamp(min=_MIN_NORM)
            for index, row_cosines in zip(indices, cosines.cpu().numpy()):
                scores[index] = row_cosines[: rows[index].shape[1]]
    return [scores[index] for index in range(len(rows))]

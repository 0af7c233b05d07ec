"""SFFA's embedding loss, and the vectors that it trains."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hexp.models.backends.batch import Batch
from hexp.models.backends.torch_backend import TorchBackend
from hexp.models.classifier import Classifier
from hexp.models.networks import compute_order_aware_vectors


def get_sffa_layers(model: Classifier) -> tuple[nn.Embedding, nn.Linear]:
    """Return the token embedding and the output layer of `model`, which is from `hexp.train`."""
    backend = model.backend
    assert isinstance(backend, TorchBackend) and backend.embedding is not None
    return backend.embedding, backend.head


def compute_sffa_vectors(model: Classifier, batch: Batch) -> Tensor:
    """Return the vectors of `batch` that SFFA compares with the class vectors, of shape (rows, tokens, width)."""
    embedding, _ = get_sffa_layers(model)
    vectors = embedding(batch.ids)
    return compute_order_aware_vectors(vectors, batch.segment_indices) if model.recipe["scored"] == "t" else vectors


def compute_segment_means(vectors: Tensor, batch: Batch) -> Tensor:
    """Return the mean of `vectors` over each text of a pair, of shape (rows, 2, width). A missing text's is zero."""
    weights = torch.stack([batch.segment_indices == 0, batch.segment_indices == 1], dim=1).to(vectors.dtype)
    return weights @ vectors / weights.sum(-1, keepdim=True).clamp(min=1)


def compute_embedding_loss(model: Classifier, batch: Batch, class_indices: Tensor) -> Tensor:
    """Compute Equation 2 of Babiker et al.: the cosine distance between each text's vector and its class vector.

    Args:
        model: A model from `hexp.train`.
        batch: The texts.
        class_indices: The class of each text, of shape (rows,).

    Returns:
        The mean distance, a scalar. No gradient flows to the class vectors.
    """
    _, head = get_sffa_layers(model)
    text_vectors = compute_segment_means(compute_sffa_vectors(model, batch), batch).sum(1)
    return (1 - functional.cosine_similarity(text_vectors, head.weight.detach()[class_indices])).mean()

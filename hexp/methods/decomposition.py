"""Contextual decomposition: each activation is split into a part due to a group of words, and the remainder.

The two parts always sum to the ordinary activation. The rules are those of Jin et al. (2020) for transformers, with the
activation rule of Hsu et al. (2024); of Murdoch et al. (2018) for the LSTM; and of Singh et al. (2019) for the CNN.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hexp.errors import InputError
from hexp.models.backends import bert
from hexp.models.backends.batch import Batch
from hexp.models.backends.torch_backend import TorchBackend
from hexp.models.backends.transformer import TransformerBackend
from hexp.models.encodings.tokens import EncodedTokens
from hexp.models.networks import CNN, AttentionBiLSTM
from hexp.models.pooled_convolution import pad_for_convolution
from hexp.reasons import Positions
from hexp.scoring import Scorer

type TensorFunction = Callable[[Tensor], Tensor]


class Decomposition(NamedTuple):
    """The two parts of an activation, which the papers call beta and gamma. The first axis indexes the groups."""

    relevant: Tensor
    irrelevant: Tensor

    @property
    def total(self) -> Tensor:
        """The ordinary activation. It is the same for every group, so its first axis has length 1."""
        return self.relevant[:1] + self.irrelevant[:1]

    def apply(self, function: TensorFunction) -> Decomposition:
        """Apply a linear `function` to both parts."""
        return Decomposition(function(self.relevant), function(self.irrelevant))

    def add(self, other: Decomposition) -> Decomposition:
        """Return the decomposition of the sum of two activations."""
        return Decomposition(self.relevant + other.relevant, self.irrelevant + other.irrelevant)


type Decomposer = Callable[[Batch, Tensor], Decomposition]
"""Decomposes the logits of a batch of one text. The tensor flags each group's tokens: shape (groups, tokens, 1)."""


def _split_embeddings(embeddings: Tensor, in_group: Tensor) -> Decomposition:
    return Decomposition(embeddings * in_group, embeddings * ~in_group)


def _decompose_linear(layer: nn.Linear, inputs: Decomposition) -> Decomposition:
    """The bias is irrelevant."""
    relevant = functional.linear(inputs.relevant, layer.weight)
    return Decomposition(relevant, layer(inputs.total) - relevant)


def _decompose_by_shapley_value(activation: TensorFunction, inputs: Decomposition) -> Decomposition:
    """The relevant part is the mean of its effect without and with the irrelevant part."""
    relevant, irrelevant = inputs
    total = activation(relevant + irrelevant)
    effect = (activation(relevant) - activation(relevant.new_zeros(1)) + total - activation(irrelevant)) / 2
    return Decomposition(effect, total - effect)


def _decompose_by_difference(activation: TensorFunction, inputs: Decomposition) -> Decomposition:
    """The relevant part is what it adds to the irrelevant part. By itself it is out of a transformer's distribution."""
    irrelevant = activation(inputs.irrelevant)
    return Decomposition(activation(inputs.relevant + inputs.irrelevant) - irrelevant, irrelevant)


def _decompose_layer_norm(layer: nn.LayerNorm, inputs: Decomposition) -> Decomposition:
    """The standard deviation is that of the total, and the bias is irrelevant."""
    deviation = ((inputs.relevant + inputs.irrelevant).var(-1, correction=0, keepdim=True) + layer.eps).sqrt()
    relevant, irrelevant = inputs.apply(lambda x: layer.weight * (x - x.mean(-1, keepdim=True)) / deviation)
    return Decomposition(relevant, irrelevant + layer.bias)


def _decompose_attention(layer: bert.EncoderLayer, head_count: int, inputs: Decomposition) -> Decomposition:
    """The attention weights are those of the total, and are held constant."""

    def split_heads(x: Tensor) -> Tensor:
        return x.unflatten(-1, (head_count, -1)).transpose(1, 2)

    queries = split_heads(layer.query(inputs.total))
    keys = split_heads(layer.key(inputs.total))
    weights = (queries @ keys.transpose(2, 3) / queries.shape[-1] ** 0.5).softmax(-1)
    values = _decompose_linear(layer.value, inputs)
    attended = values.apply(lambda x: (weights @ split_heads(x)).transpose(1, 2).flatten(2))
    return _decompose_linear(layer.output, attended)


def _decompose_transformer(backend: TransformerBackend, batch: Batch, in_group: Tensor) -> Decomposition:
    module = backend.module
    arguments = backend.build_forward_arguments(batch)
    arguments.pop("attention_mask", None)
    hidden = _split_embeddings(module.base_model.embeddings(input_ids=batch.ids, **arguments), in_group)
    for layer in bert.get_encoder_layers(module):
        attended = _decompose_attention(layer, module.config.num_attention_heads, hidden)
        hidden = _decompose_layer_norm(layer.first_norm, attended.add(hidden))
        intermediate = _decompose_linear(layer.intermediate_projection, hidden)
        output = _decompose_linear(layer.output_projection, _decompose_by_difference(layer.activation, intermediate))
        hidden = _decompose_layer_norm(layer.second_norm, output.add(hidden))
    pooler, activation, classifier = bert.get_classification_head(module)
    pooled = _decompose_linear(pooler, hidden.apply(lambda x: x[:, 0]))
    return _decompose_linear(classifier, _decompose_by_difference(activation, pooled))


def _decompose_with_shared_bias(layer: nn.Module, inputs: Decomposition) -> Decomposition:
    """The bias of a linear or convolutional layer is divided in proportion to the parts' absolute values."""
    assert isinstance(layer, nn.Conv1d | nn.Linear) and layer.bias is not None
    if isinstance(layer, nn.Conv1d):
        relevant, irrelevant = inputs.apply(lambda x: functional.conv1d(x, layer.weight))
        bias = layer.bias[:, None]
    else:
        relevant, irrelevant = inputs.apply(lambda x: x @ layer.weight.T)
        bias = layer.bias
    fraction = (relevant.abs() / (relevant.abs() + irrelevant.abs())).nan_to_num(0.5)
    return Decomposition(relevant + fraction * bias, irrelevant + (1 - fraction) * bias)


def _decompose_relu(inputs: Decomposition) -> Decomposition:
    relevant = inputs.relevant.relu()
    return Decomposition(relevant, (inputs.relevant + inputs.irrelevant).relu() - relevant)


def _decompose_cnn(network: CNN, batch: Batch, in_group: Tensor) -> Decomposition:
    embeddings = _split_embeddings(network.embed(batch), in_group)
    pooled = []
    for layer in network.convolutions:
        assert isinstance(layer, nn.Conv1d)
        inputs = embeddings.apply(partial(pad_for_convolution, size=layer.kernel_size[0]))
        features = _decompose_relu(_decompose_with_shared_bias(layer, inputs))
        # Max pooling selects the position at which the total is largest.
        max_positions = layer(inputs.total).relu().argmax(-1, keepdim=True).expand(len(in_group), -1, -1)
        pooled.append(features.apply(partial(torch.gather, dim=-1, index=max_positions)))
    concatenated = Decomposition(*(torch.cat(features, dim=1)[..., 0] for features in zip(*pooled)))
    hidden = _decompose_relu(_decompose_with_shared_bias(network.dense, concatenated))
    return _decompose_with_shared_bias(network.head, hidden)


class _Gate(NamedTuple):
    """An LSTM gate's activation, and the shares of it that are due to the group and to the bias."""

    total: Tensor
    relevant: Tensor
    bias: Tensor


def _decompose_gate(activation: TensorFunction, relevant: Tensor, irrelevant: Tensor, bias: Tensor) -> _Gate:
    total = activation(relevant + irrelevant + bias)
    effect = (activation(relevant + bias) - activation(bias) + total - activation(irrelevant + bias)) / 2
    return _Gate(total, effect, activation(bias))


def _decompose_lstm(lstm: nn.LSTM, embeddings: Tensor, in_group: Tensor) -> Decomposition:
    """Decompose the hidden states of one direction, of shape (groups, tokens, width)."""
    input_weight, hidden_weight, input_bias, hidden_bias = lstm.parameters()
    activations = (torch.sigmoid, torch.sigmoid, torch.tanh, torch.sigmoid)
    biases = (input_bias + hidden_bias).chunk(len(activations))
    cell = relevant_cell = embeddings.new_zeros(len(in_group), lstm.hidden_size)
    hidden = Decomposition(cell, cell)
    states = []
    for token_input, token_in_group in zip(embeddings[0] @ input_weight.T, in_group.unbind(1)):
        gate_inputs = hidden.apply(lambda x: x @ hidden_weight.T).add(_split_embeddings(token_input, token_in_group))
        relevant_inputs, irrelevant_inputs = (x.chunk(len(activations), dim=1) for x in gate_inputs)
        input_gate, forget_gate, candidate, output_gate = map(
            _decompose_gate, activations, relevant_inputs, irrelevant_inputs, biases
        )
        cell = forget_gate.total * cell + input_gate.total * candidate.total
        relevant_cell = (
            (forget_gate.relevant + forget_gate.bias) * relevant_cell
            + input_gate.relevant * (candidate.relevant + candidate.bias)
            + input_gate.bias * candidate.relevant
            + input_gate.bias * candidate.bias * token_in_group
        )
        squashed_cell = _decompose_by_shapley_value(torch.tanh, Decomposition(relevant_cell, cell - relevant_cell))
        hidden = squashed_cell.apply(output_gate.total.mul)
        states.append(hidden)
    return Decomposition(*(torch.stack(sequence, dim=1) for sequence in zip(*states)))


def _decompose_bilstm(network: AttentionBiLSTM, batch: Batch, in_group: Tensor) -> Decomposition:
    """The attention weights are those of the total, and are held constant."""
    embeddings = network.embed(batch)
    backward = _decompose_lstm(network.backward, embeddings.flip(1), in_group.flip(1)).apply(lambda x: x.flip(1))
    hidden = _decompose_lstm(network.onward, embeddings, in_group).add(backward)
    weights = network.compute_attention_weights(hidden.total, batch)
    pooled = hidden.apply(lambda x: (weights * x).sum(1))
    return _decompose_linear(network.head, _decompose_by_shapley_value(torch.tanh, pooled))


def _select_decomposer(backend: TorchBackend) -> Decomposer | None:
    if isinstance(backend, TransformerBackend):
        is_supported = backend.is_bert_like and bert.has_fused_pass(backend.module)
        return partial(_decompose_transformer, backend) if is_supported else None
    if type(backend.module) is CNN:
        return partial(_decompose_cnn, backend.module)
    if type(backend.module) is AttentionBiLSTM:
        return partial(_decompose_bilstm, backend.module)
    return None


def decompose_logits(scorer: Scorer, groups: Sequence[Positions]) -> np.ndarray:
    """Decompose the logits of the scorer's text.

    Args:
        scorer: The text's scorer.
        groups: Groups of word indices.

    Returns:
        The relevant and the irrelevant logits for each group, of shape (2, groups, classes).

    Raises:
        InputError: There are no rules for the model's architecture.
    """
    encoded = scorer.encoded
    backend = scorer.model.backend
    if not (
        isinstance(encoded, EncodedTokens)
        and isinstance(backend, TorchBackend)
        and (decompose := _select_decomposer(backend))
    ):
        raise InputError(
            "acd needs the layers of a BERT, DistilBERT or RoBERTa classifier without `windows`, or of the cnn or "
            f"attbilstm network, and {scorer.model.name} is none of these. he-fast works on any classifier."
        )
    batch = backend.collate([encoded.row])
    token_membership = scorer.build_membership_matrix(groups) @ encoded.get_token_coverage()
    in_group = torch.as_tensor(token_membership, device=backend.device)[..., None]
    groups_per_batch = max(1, backend.max_batch_tokens // 2 // in_group.shape[1])
    with backend.evaluation_mode(), torch.inference_mode():
        logits = [torch.stack(decompose(batch, chunk)) for chunk in in_group.split(groups_per_batch)]
    return torch.cat(logits, dim=1).cpu().double().numpy()

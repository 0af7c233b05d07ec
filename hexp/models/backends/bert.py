"""The layers of BERT-like encoders under one set of names. The modules of transformers are untyped, hence `Any`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra")
"""Encoders whose classifier reads only the first token."""


class EncoderLayer(NamedTuple):
    """One layer, `module`, and its submodules in the order in which they are applied."""

    module: nn.Module
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    first_norm: nn.LayerNorm
    intermediate_projection: nn.Linear
    activation: Callable[[Tensor], Tensor]
    output_projection: nn.Linear
    second_norm: nn.LayerNorm


def get_encoder_layers(module: Any) -> list[EncoderLayer]:
    """Return the layers of a classifier whose type is in `MODEL_TYPES`."""
    if module.config.model_type == "distilbert":
        return list(map(_describe_distilbert_layer, module.base_model.transformer.layer))
    return list(map(_describe_bert_layer, module.base_model.encoder.layer))


def _describe_bert_layer(layer: Any) -> EncoderLayer:
    return EncoderLayer(
        module=layer,
        query=layer.attention.self.query,
        key=layer.attention.self.key,
        value=layer.attention.self.value,
        output=layer.attention.output.dense,
        first_norm=layer.attention.output.LayerNorm,
        intermediate_projection=layer.intermediate.dense,
        activation=layer.intermediate.intermediate_act_fn,
        output_projection=layer.output.dense,
        second_norm=layer.output.LayerNorm,
    )


def _describe_distilbert_layer(layer: Any) -> EncoderLayer:
    return EncoderLayer(
        module=layer,
        query=layer.attention.q_lin,
        key=layer.attention.k_lin,
        value=layer.attention.v_lin,
        output=layer.attention.out_lin,
        first_norm=layer.sa_layer_norm,
        intermediate_projection=layer.ffn.lin1,
        activation=layer.ffn.activation,
        output_projection=layer.ffn.lin2,
        second_norm=layer.output_layer_norm,
    )


def get_classification_head(module: Any) -> tuple[nn.Linear, Callable[[Tensor], Tensor], nn.Linear]:
    """Return the dense layer, the activation and the output layer that turn the first token's state into logits."""
    if module.config.model_type == "distilbert":
        return module.pre_classifier, torch.relu, module.classifier
    if module.config.model_type == "bert":
        return module.base_model.pooler.dense, torch.tanh, module.classifier
    return module.classifier.dense, torch.tanh, module.classifier.out_proj


def has_fused_pass(module: Any) -> bool:
    """Return whether the embeddings, `get_encoder_layers` and `get_classification_head` are the whole classifier."""
    return module.config.model_type != "electra" and not getattr(module.config, "is_decoder", False)

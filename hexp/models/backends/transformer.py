"""Hugging Face classifiers, and any torch module that reads a Hugging Face tokenizer's ids."""

import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from hexp.errors import InputError
from hexp.models.backends import bert
from hexp.models.backends.batch import Batch
from hexp.models.backends.cpu_fast_path.fused_bert import FusedBert
from hexp.models.backends.torch_backend import ForwardFactory, TorchBackend, set_attribute
from hexp.models.encodings.base import TOKEN_IDS, TokenRow

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

PADDING_INVARIANT_MODEL_TYPES = (*bert.MODEL_TYPES, "albert", "deberta", "deberta-v2", "modernbert", "mpnet")
"""Types whose outputs do not change with padding. Some others, such as FNet and MobileBERT, read it."""
_UNLIMITED_LENGTH = 10**9
"""A tokenizer without a limit reports a `model_max_length` above this."""
_MIN_PROBABILITY = 1e-38
_SIGMOID_EPSILON = 1e-7
"""Bounds that keep the inverse of a float32 softmax and of a float32 sigmoid finite."""
_SIGMOID_TOLERANCE = 1e-4
"""A module may clamp its sigmoid by this much."""


def is_library_class(module: nn.Module) -> bool:
    """Return whether the class of `module` ships with transformers. Remote code and a user's subclass do not."""
    return type(module).__module__.startswith("transformers.")


class TransformerBackend(TorchBackend):
    """A sequence classifier whose forward takes the outputs of a Hugging Face tokenizer.

    Attributes:
        is_bert_like: Whether the module is transformers' own class for one of `bert.MODEL_TYPES`.
        first_position: The position id of a row's first token.
        final_activation: The result of `detect_output_activation`.
        max_tokens: The maximum length of a row that the module and its tokenizer allow, if either has one.

    Raises:
        InputError: The module's forward requires a parameter that the tokenizer does not provide.
    """

    def __init__(self, module: nn.Module, tokenizer: PreTrainedTokenizerBase, output: str) -> None:
        self.config: Any = getattr(module, "config", None)
        self._model_type = getattr(self.config, "model_type", None) if is_library_class(module) else None
        self.is_bert_like = self._model_type in bert.MODEL_TYPES
        super().__init__(module, output)
        special_ids = (tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        self.padding_id = next((token_id for token_id in special_ids if token_id is not None), 0)
        self._input_names = _find_input_names(module, tokenizer)
        self.final_activation: str | None = None
        if self.embedding is not None:
            self.masks += ("zero",)
        if self.is_bert_like:
            self.masks += ("pad-hidden",)

        # RoBERTa-like models derive positions from the ids and skip pad tokens. A masked word must keep its position.
        padding_position = getattr(self._position_embedding, "padding_idx", None)
        self.first_position = 0 if padding_position is None else padding_position + 1
        table_size = getattr(self._position_embedding, "num_embeddings", 0)
        position_count = getattr(self.config, "max_position_embeddings", None) or table_size
        limits = (tokenizer.model_max_length, position_count - self.first_position)
        self.max_tokens = min((limit for limit in limits if 0 < limit < _UNLIMITED_LENGTH), default=None)

    @override
    def _inspect_structure(self) -> None:
        super()._inspect_structure()
        # A hook or a replaced layer may pool over padding.
        self.supports_mixed_lengths = self._model_type in PADDING_INVARIANT_MODEL_TYPES and self.is_unmodified
        self._position_embedding: nn.Module | None = next(
            (layer for name, layer in self.module.named_modules() if name.endswith("position_embeddings")), None
        )

    @property
    @override
    def embedding(self) -> nn.Embedding | None:
        # An encoder-decoder has a lookup in each half, and never calls the one that it returns.
        if getattr(self.config, "is_encoder_decoder", False) or not hasattr(self.module, "get_input_embeddings"):
            return None
        return self.module.get_input_embeddings()

    @property
    @override
    def head(self) -> nn.Linear:
        layers = (layer for layer in reversed(self._submodules) if isinstance(layer, nn.Linear))
        return next(layer for layer in layers if layer.out_features == self.config.num_labels)

    @override
    def iter_batches(self, rows: Sequence[TokenRow]) -> Iterator[list[int]]:
        if not getattr(self.config, "is_encoder_decoder", False):
            yield from super().iter_batches(rows)
            return
        # BART and T5 reject a batch whose rows have different numbers of end tokens, and a text may contain one.
        end_counts = np.array([(row[TOKEN_IDS] == self.config.eos_token_id).sum() for row in rows])
        for end_count in np.unique(end_counts):
            indices = np.flatnonzero(end_counts == end_count)
            for batch in super().iter_batches([rows[index] for index in indices.tolist()]):
                yield indices[batch].tolist()

    def build_forward_arguments(self, batch: Batch) -> dict[str, Tensor]:
        """Return the keyword arguments of the module's forward, other than the ids."""
        arguments = {"attention_mask": batch.attention_mask, "token_type_ids": batch.token_type_ids}
        if self.is_bert_like or self.first_position:
            arguments["position_ids"] = batch.positions + self.first_position
        if self._is_standard_encoder and self.config._attn_implementation == "sdpa" and not self.is_on_cpu:
            # transformers waits for the device to check whether a 2D mask is all ones. It uses a 4D mask as it is.
            arguments["attention_mask"] = batch.attention_mask.bool()[:, None, None]
        return {name: value for name, value in arguments.items() if name in self._input_names}

    @override
    def compute_logits(self, batch: Batch) -> Tensor:
        arguments = self.build_forward_arguments(batch)
        with self._override_positions(batch):
            if "input_ids" in self._input_names:
                result = self.module(input_ids=batch.ids, **arguments)
            else:
                result = self.module(batch.ids, **arguments)
        if not isinstance(result, Tensor):
            result = result["logits"] if isinstance(result, Mapping) else result[0]
        if self.final_activation == "single-label":
            return result.float().clamp(min=_MIN_PROBABILITY).log()
        if self.final_activation == "multi-label":
            return result.float().logit(_SIGMOID_EPSILON)
        return result

    def detect_output_activation(self, rows: Sequence[TokenRow]) -> str | None:
        """Detect a softmax or sigmoid at the end of the module, which `compute_logits` then inverts.

        Args:
            rows: Rows of equal length that the module can read.

        Returns:
            ``single-label`` for a softmax, ``multi-label`` for a sigmoid, or None.
        """
        self.final_activation = None
        try:
            with self.evaluation_mode(), torch.no_grad(), _SigmoidRecorder() as recorder:
                outputs = self.compute_logits(self.collate(rows))
        except Exception:  # The module may not accept this text. The loader's own probes report that.
            logger.info("The module failed while its final activation was being detected.", exc_info=True)
            return None
        if recorder.has_recorded(outputs):
            self.final_activation = "multi-label"
        elif _is_distribution(outputs):
            self.final_activation = "single-label"
        return self.final_activation

    def _override_positions(self, batch: Batch) -> AbstractContextManager[object]:
        """Where a wrapper's forward has no `position_ids`, pass them straight to the position embedding."""
        if self._position_embedding is None or not self.first_position or "position_ids" in self._input_names:
            return nullcontext()
        position_ids = batch.positions + self.first_position

        def replace_positions(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
            row_count, length = position_ids.shape
            if inputs[0].shape[:-1] != (row_count,) or inputs[0].shape[-1] < length:
                return None
            return torch.cat([position_ids, inputs[0][:, length:]], dim=1)  # Longformer has appended padding.

        return self._position_embedding.register_forward_pre_hook(replace_positions)

    @contextmanager
    @override
    def evaluation_mode(self) -> Iterator[None]:
        with super().evaluation_mode():
            # A decoder rejects a batch unless it has a pad id. Its rows are never padded, so no token may match it.
            has_pad_id = getattr(self.config, "pad_token_id", 0) is not None
            with nullcontext() if has_pad_id else set_attribute(self.config, "pad_token_id", -1):
                yield

    @property
    def _is_standard_encoder(self) -> bool:
        return self.is_bert_like and self.is_unmodified and not getattr(self.config, "is_decoder", False)

    def skip_unread_tokens(self) -> AbstractContextManager[object]:
        """Return a context in which the last feed-forward block computes only the token that the head reads."""
        if not self._is_standard_encoder or self.config.chunk_size_feed_forward:
            return nullcontext()
        last_norm = bert.get_encoder_layers(self.module)[-1].first_norm
        return last_norm.register_forward_hook(lambda module, inputs, hidden: hidden[:, :1])

    @override
    def compute_plain_logits(self, rows: Sequence[TokenRow]) -> Tensor:
        with self.skip_unread_tokens():
            return super().compute_plain_logits(rows)

    @override
    def get_fused_factory(self) -> ForwardFactory | None:
        if not self.is_bert_like or not bert.has_fused_pass(self.module):
            return None
        return partial(
            FusedBert,
            self.module,
            first_position=self.first_position,
            uses_token_types="token_type_ids" in self._input_names,
            dtype=getattr(torch, self.precision),
        )

    @override
    def list_copied_weights(self) -> list[Tensor]:
        if not self._is_standard_encoder:
            return []
        return [weight for layer in bert.get_encoder_layers(self.module) for weight in layer.module.parameters()]


def _find_input_names(module: nn.Module, tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """Return the inputs that the module's forward takes by name. Without `input_ids`, the ids are positional."""
    signature = inspect.signature(module.forward)
    names = set(signature.parameters)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if inspect.Parameter.VAR_KEYWORD in kinds:
        names |= set(tokenizer.model_input_names) - {"input_ids"}
        if kinds[0] in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            names.add("input_ids")
        # transformers' classes would pass an unknown keyword argument on to their attention function.
        if is_library_class(module) and "token_type_ids" not in signature.parameters:
            names.discard("token_type_ids")
    provided_names = {"input_ids", "attention_mask", *tokenizer.model_input_names}
    positional_arguments = [] if "input_ids" in names else [None]
    try:
        signature.bind(*positional_arguments, **dict.fromkeys(names & provided_names))
    except TypeError as error:
        raise InputError(
            f"Cannot call {type(module).__name__}.forward({', '.join(signature.parameters)}) with the tokenizer's "
            f"outputs {sorted(provided_names)}: {error}. Give the parameters these names, or wrap the module in a "
            "function from texts to scores."
        ) from None
    return names & {*provided_names, "position_ids"}


def _is_distribution(outputs: Tensor) -> bool:
    """Return whether each row of `outputs` holds the probabilities of at least two classes."""
    if outputs.dim() != 2 or outputs.shape[1] < 2 or not outputs.is_floating_point():
        return False
    tolerance = max(1e-4, torch.finfo(outputs.dtype).eps)
    return bool(outputs.min() >= 0 and (outputs.float().sum(dim=1) - 1).abs().max() < tolerance)


class _SigmoidRecorder(TorchDispatchMode):
    """Records every sigmoid. Unlike the autograd graph, this also works with frozen weights."""

    def __init__(self) -> None:
        super().__init__()
        self._sigmoids: list[Tensor] = []

    @override
    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.sigmoid.default, torch.ops.aten.sigmoid_.default):
            self._sigmoids.append(result.clone())
        elif func == torch.ops.aten.exp.default:  # The sigmoid may be written out, in either of its two forms.
            self._sigmoids += [1 / (1 + result), result / (1 + result)]
        return result

    def has_recorded(self, outputs: Tensor) -> bool:
        """Return whether `outputs` are the values of a recorded sigmoid, in any shape and type."""
        candidates = (sigmoid for sigmoid in self._sigmoids if sigmoid.numel() == outputs.numel())
        return any(
            torch.allclose(sigmoid.flatten().to(outputs), outputs.flatten(), atol=_SIGMOID_TOLERANCE)
            for sigmoid in candidates
        )

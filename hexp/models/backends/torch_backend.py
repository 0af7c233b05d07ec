"""A torch module over token ids, run by the fastest forward implementation that agrees with the module's own."""

import copy
import logging
import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import groupby
from typing import Any, Self, override

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor, nn
from torch.nn import functional

from hexp.errors import InputError, check_choice, warn_user
from hexp.models import devices
from hexp.models.backends.base import Backend, PendingOutputs
from hexp.models.backends.batch import Batch, collate_tokens, concatenate_rows, get_row_lengths, group_by_length
from hexp.models.backends.cpu_fast_path import linear
from hexp.models.encodings.base import TOKEN_IDS, ZERO_EMBEDDING_ID, TokenRow
from hexp.progress import ProgressCallback, ignore_progress

logger = logging.getLogger(__name__)

type ForwardFunction = Callable[[Sequence[TokenRow]], Tensor]
"""Computes logits of shape (rows, classes)."""
type ForwardFactory = Callable[[], ForwardFunction]

PLAIN_PATH = "plain pass"
ONEDNN_PATH = "plain pass, with oneDNN"
HALF_WEIGHTS_PATH = "plain pass, with half-precision weights"
FUSED_PATH = "fused pass"

_FLOAT32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.1
"""The largest error of a fast path's logits, as a fraction of the largest logit or of 1."""
_CPU_PADDING_FRACTION = 1 / 24
_GPU_PADDING_FRACTION = 1 / 10
"""The fraction of `max_batch_tokens` that may be padding. It costs about as much as starting another batch."""
_UNMODIFIED_PACKAGES = ("torch.nn.modules.", "transformers.models.", "transformers.activations", "hexp.models.networks")

# A module's mode and hooks are changed while it runs and then restored, so threads must not run it concurrently.
_module_lock = threading.RLock()


class TorchBackend(Backend[TokenRow]):
    """Batching, precision and the choice of a fast path. A subclass defines how its type of module is called.

    Attributes:
        module: The model. Its class is the user's, so its attributes are not typed.
        output: ``single-label``, ``multi-label`` or ``regression``, which selects the activation after the logits.
        requested_precision: The argument of `set_precision`.
        probe_rows: The rows on which a fast path is compared with the module. Without any, no fast path is used.
        rejected_paths: The reason why each rejected fast path is not used.
        padding_id: The token id of padding, and of a row that has no token left.
        supports_mixed_lengths: Whether padding leaves every output unchanged, so that lengths may differ in a batch.
        max_cpu_batch_tokens: The tokens in a batch on a CPU. With more, activations no longer fit in the cache.
        max_gpu_batch_tokens: The tokens in a batch on an accelerator, in float32.
        is_unmodified: The result of `is_unmodified_module` at the last `refresh`.
    """

    batch_size = 4096
    path = PLAIN_PATH
    padding_id: int
    supports_mixed_lengths = True
    max_cpu_batch_tokens = 1024
    max_gpu_batch_tokens = 32_768

    def __init__(self, module: nn.Module, output: str) -> None:
        self.module: Any = module
        self.output = output
        self.requested_precision = "float32"
        self.probe_rows: Sequence[TokenRow] = []
        self.rejected_paths: dict[str, str] = {}
        self._fast_forward: ForwardFunction | None = None
        self._module_state: object = None
        self._verified_length = 0
        self._logit_scale = 1.0
        self._inspect_structure()

    def __getstate__(self) -> dict[str, Any]:
        """Omit the fast path. A copy, which may be on another machine, selects its own."""
        return {**vars(self), "path": PLAIN_PATH, "_fast_forward": None, "_module_state": None}

    @abstractmethod
    def compute_logits(self, batch: Batch) -> Tensor:
        """Return the module's differentiable output for `batch`, of shape (rows, classes)."""

    @property
    @abstractmethod
    def embedding(self) -> nn.Embedding | None:
        """The lookup of token embeddings, before positions are added, if the module exposes it."""

    @property
    @abstractmethod
    def head(self) -> nn.Linear:
        """The output layer, whose rows are SFFA's class vectors."""

    # Device and precision

    @property
    def device(self) -> torch.device:
        """The device of the first weight that is not offloaded."""
        weight_devices = (weight.device for weight in self.module.parameters() if not weight.is_meta)
        return next(weight_devices, torch.device("cpu"))

    @property
    def is_on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    @override
    def is_asynchronous(self) -> bool:
        return not self.is_on_cpu

    @property
    @override
    def precision(self) -> str:
        if self.requested_precision != "float32":
            return self.requested_precision
        if torch.bfloat16 in self._weight_dtypes:
            return "bfloat16"
        return "float16" if torch.float16 in self._weight_dtypes else "float32"

    def set_precision(self, precision: str) -> None:
        """Compute in `precision`, one of `devices.PRECISIONS`. The module's own weights keep their type."""
        check_choice("precision", precision, devices.PRECISIONS)
        self.requested_precision = precision
        if precision == "bfloat16" and not devices.supports_bfloat16(self.device):
            warn_user(
                "This hardware has no bfloat16 instructions, so `precision='bfloat16'` is emulated: it is both less "
                "exact and slower than float32."
            )

    def copy_with_precision(self, precision: str) -> Self:
        """Return a back end that shares this one's module and computes in `precision`."""
        backend = copy.copy(self)
        backend.requested_precision = precision
        return backend

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context that computes in the requested precision, where the weights have another type."""
        dtype = getattr(torch, self.requested_precision)
        if dtype == torch.float32 or self._weight_dtypes == {dtype}:
            return nullcontext()
        return torch.autocast(self.device.type, dtype)

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """Disable dropout and cuDNN's TF32 inside the context. Afterwards the module is as it was."""
        with _disable_training(self._submodules), ExitStack() as stack:
            if not self.is_on_cpu:
                stack.enter_context(devices.disable_cudnn_tf32())
                stack.enter_context(devices.disable_cudnn_attention())
            yield

    @contextmanager
    def gradient_mode(self) -> Iterator[None]:
        """Enter `evaluation_mode` for a backward pass, which cuDNN's recurrent layers have only in training mode."""
        with self.evaluation_mode(), ExitStack() as stack:
            for layer in self._submodules:
                if isinstance(layer, nn.RNNBase):
                    stack.enter_context(set_attribute(layer, "training", True))
                    stack.enter_context(set_attribute(layer, "dropout", 0.0))
            yield

    # Running rows

    @property
    def max_batch_tokens(self) -> int:
        """The maximum number of tokens in a batch on the module's device."""
        return self.max_cpu_batch_tokens if self.is_on_cpu else self.max_gpu_batch_tokens

    @override
    def iter_batches(self, rows: Sequence[TokenRow]) -> Iterator[list[int]]:
        max_tokens = self.max_batch_tokens
        if not self.is_on_cpu and self.precision != "float32":  # A batch of the same memory has twice the tokens.
            max_tokens *= 2
        if self.path == FUSED_PATH:  # It computes nothing for padding.
            max_padding = math.inf
        elif self.supports_mixed_lengths:
            max_padding = max_tokens * (_CPU_PADDING_FRACTION if self.is_on_cpu else _GPU_PADDING_FRACTION)
        else:
            max_padding = 0
        lengths = get_row_lengths(rows)
        return group_by_length(lengths, max_rows=self.batch_size, max_tokens=max_tokens, max_padding=max_padding)

    def collate(self, rows: Sequence[TokenRow]) -> Batch:
        """Pad `rows` into tensors on the module's device."""
        return collate_tokens(concatenate_rows(rows), get_row_lengths(rows), self.padding_id, self.device)

    def compute_reference_logits(self, rows: Sequence[TokenRow]) -> Tensor:
        """Return the logits of the module's own forward pass on `rows`, with which every fast path must agree."""
        tokens = concatenate_rows(rows)
        batch = collate_tokens(tokens, get_row_lengths(rows), self.padding_id, self.device)
        if ZERO_EMBEDDING_ID in tokens[TOKEN_IDS] and self.embedding is not None:
            return self._compute_logits_with_zeros(batch, self.embedding)
        return self.compute_logits(batch)

    def _compute_logits_with_zeros(self, batch: Batch, embedding: nn.Module) -> Tensor:
        """Compute logits with a zero vector for each `ZERO_EMBEDDING_ID`."""
        is_kept = batch.ids != ZERO_EMBEDDING_ID
        was_applied = False

        def zero_embeddings(module: nn.Module, inputs: object, vectors: Tensor) -> Tensor:
            nonlocal was_applied
            was_applied = True
            added_padding = vectors.shape[1] - is_kept.shape[1]  # Longformer pads to a multiple of its window.
            return vectors * functional.pad(is_kept, (0, added_padding), value=True)[..., None]

        with embedding.register_forward_hook(zero_embeddings):
            logits = self.compute_logits(batch._replace(ids=batch.ids.clamp(min=0)))
        if not was_applied:
            raise InputError("The mask 'zero' cannot be used: this model bypasses its own embedding layer. Use 'pad'.")
        return logits

    def compute_plain_logits(self, rows: Sequence[TokenRow]) -> Tensor:
        """Return the logits of the module's own forward pass on `rows`, in the requested precision."""
        with self.autocast():
            return self.compute_reference_logits(rows)

    @override
    def submit(self, rows: Sequence[TokenRow]) -> PendingOutputs:
        return self._start_batches(rows, ignore_progress)

    @override
    def _start_batches(self, rows: Sequence[TokenRow], advance: ProgressCallback) -> PendingOutputs:
        with self.evaluation_mode(), torch.inference_mode():
            self._verify_longest_row(rows)
            return super()._start_batches(rows, advance)

    @override
    def run_batch(self, rows: Sequence[TokenRow]) -> Tensor:
        """Return logits on the device, so that the host prepares the next batch without waiting for them."""
        forward = self._fast_forward or self.compute_plain_logits
        return forward(rows)

    @override
    def collect_outputs(self, batch_outputs: list[Tensor]) -> np.ndarray:
        """Apply the activation in float64, since interactions are differences between probabilities very near 1."""
        logits = torch.cat(batch_outputs).cpu().double().numpy()
        if self.output == "regression":
            return logits
        return softmax(logits, axis=-1) if self.output == "single-label" else expit(logits)

    # Selecting a fast path

    def get_fused_factory(self) -> ForwardFactory | None:
        """Return the constructor of a CPU forward pass that is written for this architecture, if there is one."""
        return None

    def list_copied_weights(self) -> list[Tensor]:
        """Return the weights of which a CPU fast path may hold copies."""
        return []

    def list_fast_paths(self) -> dict[str, ForwardFactory]:
        """Return the constructor of each fast path that applies to the module as it now is, the fastest first."""
        paths: dict[str, ForwardFactory] = {}
        is_replaceable = self.is_unmodified and self._weight_dtypes == {torch.float32}
        if not self.is_on_cpu:
            if is_replaceable and self.precision != "float32":
                paths[HALF_WEIGHTS_PATH] = lambda: self.copy_with_half_weights().compute_plain_logits
            return paths
        if is_replaceable and self.precision != "float16" and (fused_factory := self.get_fused_factory()):
            paths[FUSED_PATH] = fused_factory
        if self.precision == "float32" and linear.is_onednn_faster():
            paths[ONEDNN_PATH] = lambda: linear.wrap_with_onednn(self.compute_plain_logits)
        return paths

    def copy_with_half_weights(self) -> Self:
        """Return a back end on a copy of the module, whose weights have the requested precision.

        Autocast would convert every weight for every batch. Buffers, such as rotary frequencies, stay in float32.
        """
        dtype = getattr(torch, self.requested_precision)
        converted_weights = {id(weight): nn.Parameter(weight.detach().to(dtype)) for weight in self.module.parameters()}
        backend = copy.copy(self)
        # `to` moves nothing here, but makes an LSTM pack its new weights for cuDNN.
        backend.module = copy.deepcopy(self.module, memo=converted_weights).to(self.device).eval()
        backend._inspect_structure()
        return backend

    def _inspect_structure(self) -> None:
        """Cache what running a batch needs to know about the module, so that no batch traverses it."""
        self._submodules: list[nn.Module] = list(self.module.modules())
        self._weight_dtypes = {weight.dtype for weight in self.module.parameters()}
        self.is_unmodified = is_unmodified_module(self.module)

    @override
    def inspect_model(self) -> None:
        """Select the forward implementation again if the module's weights, hooks, layers or device have changed."""
        with _module_lock, torch.inference_mode():
            self._inspect_structure()
            paths = self.list_fast_paths() if self.probe_rows else {}
            copied_weights = self.list_copied_weights() if self.is_on_cpu else self.module.parameters()
            checksum = _compute_checksum(copied_weights, self.device) if paths else None
            state = (list(paths), self.precision, self.device, list(map(id, self._submodules)), checksum)
            if state != self._module_state:
                self._module_state = state
                with self.evaluation_mode():
                    self._select_path(paths, self.probe_rows)

    def _select_path(self, paths: dict[str, ForwardFactory], rows: Sequence[TokenRow]) -> None:
        """Use the first of `paths` that agrees with the module on `rows`, and record why the others are rejected."""
        self.path = PLAIN_PATH
        self._fast_forward = None
        self.rejected_paths = {}
        self._logit_scale = 1.0
        for name, create_forward in paths.items():
            try:
                forward = create_forward()
                self._check_agreement(forward, rows)
            except Exception as error:  # Any failure means that this module or machine does not support the path.
                self.rejected_paths[name] = f"{type(error).__name__}: {error}"
                logger.info("The fast path %r is rejected: %s", name, self.rejected_paths[name], exc_info=error)
            else:
                self.path = name
                self._fast_forward = forward
                return

    def _check_agreement(self, forward: ForwardFunction, rows: Sequence[TokenRow]) -> None:
        """Raise `ValueError` unless `forward`, in batches, gives the logits of the module on rows without padding."""
        batches = [[rows[index] for index in indices] for indices in self.iter_batches(rows)]
        equal_lengths = (list(group) for batch in batches for _, group in groupby(batch, lambda row: row.shape[1]))
        expected = torch.cat([self.compute_reference_logits(group) for group in equal_lengths])
        actual = torch.cat([forward(batch) for batch in batches])
        if actual.shape != expected.shape:
            raise ValueError(f"The logits have shape {tuple(actual.shape)}, expected {tuple(expected.shape)}.")
        self._logit_scale = max(self._logit_scale, expected.abs().max().item())
        tolerance = self._logit_scale * (_FLOAT32_TOLERANCE if self.precision == "float32" else _HALF_TOLERANCE)
        error = (actual - expected).abs().max().item()
        if not error <= tolerance:
            raise ValueError(
                f"The logits differ from the module's by {error:.3g}, and the tolerance is {tolerance:.3g}."
            )
        self._verified_length = int(get_row_lengths(rows).max())

    def _verify_longest_row(self, rows: Sequence[TokenRow]) -> None:
        """Check the fast path on a row that is longer than any checked so far, since length can change behaviour."""
        if self._fast_forward is None:
            return
        longest_row = rows[int(get_row_lengths(rows).argmax())]
        if longest_row.shape[1] <= self._verified_length:
            return
        try:
            self._check_agreement(self._fast_forward, [longest_row])
        except Exception:
            self.compute_reference_logits([longest_row])  # If the module raises too, the fast path is not the cause.
            self._select_path(self.list_fast_paths(), [*self.probe_rows, longest_row])


@contextmanager
def set_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the existing attribute `name` of `owner` to `value` inside the context, and restore it afterwards."""
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)


@contextmanager
def _disable_training(submodules: Iterable[nn.Module]) -> Iterator[None]:
    with _module_lock:
        training_submodules = [submodule for submodule in submodules if submodule.training]
        for submodule in training_submodules:
            submodule.training = False
        try:
            yield
        finally:
            for submodule in training_submodules:
                submodule.training = True


def use_evaluation_mode(module: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which `module` is in evaluation mode. Each submodule's own mode is restored afterwards."""
    return _disable_training(module.modules())


def is_unmodified_module(module: nn.Module) -> bool:
    """Return whether `module` is as its library builds it: with no hook, adapter, patch or quantized layer."""
    if torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks:
        return False
    return all(
        type(submodule).__module__.startswith(_UNMODIFIED_PACKAGES)
        and not (submodule._forward_hooks or submodule._forward_pre_hooks or "forward" in vars(submodule))
        and all(type(weight) is nn.Parameter for weight in submodule._parameters.values() if weight is not None)
        for submodule in module.modules()
    )


def _compute_checksum(weights: Iterable[Tensor], device: torch.device) -> int:
    """Return a number that changes with any weight. A write through ``.data`` shows only in the values themselves."""
    weighted_sums = [torch.zeros(1, device=device)]
    opaque_weight_ids = []
    for weight in weights:
        if type(weight) is nn.Parameter and weight.is_floating_point() and weight.dim() and not weight.is_meta:
            coefficients = torch.linspace(1, 2, weight.shape[-1], dtype=weight.dtype, device=weight.device)
            weighted_sums.append((weight @ coefficients).flatten().to(device, torch.float32))
        else:
            opaque_weight_ids.append(id(weight))
    return hash((torch.cat(weighted_sums).cpu().numpy().tobytes(), *opaque_weight_ids))

"""Linear layers through oneDNN, on a processor where that is faster than torch's default matrix library."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hexp.models import devices
from hexp.storage import compute_hash, write_json

logger = logging.getLogger(__name__)

_MEASURED_SHAPE = (512, 768, 1536)
"""The tokens, input width and output width of the measured layer, which are typical of BERT."""
_MEASUREMENT_COUNT = 6
_MIN_ONEDNN_SPEEDUP = 1.05
"""A smaller gain is within the noise of the measurement, and not worth a second copy of the weights."""


def _pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def _apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Tensor:
    if gelu:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "gelu", [], "none")
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@cache
def has_onednn() -> bool:
    """Return whether oneDNN's linear operator works here. It is private to torch, so its result is checked."""
    inputs = torch.arange(12.0).view(3, 4)
    weight = torch.arange(8.0).view(2, 4)
    try:
        is_correct = torch.equal(_apply_onednn_linear(inputs, _pack_weight(weight)), inputs @ weight.T)
        return is_correct and torch.cpu.get_capabilities()["architecture"] == "x86_64"
    except AttributeError, RuntimeError:
        return False


def measure_onednn_speedup() -> float:
    """Return the time of a typical float32 linear layer with torch's default library, divided by that with oneDNN.

    The times are this thread's CPU time, which other processes on the machine hardly affect.
    """
    token_count, input_width, output_width = _MEASURED_SHAPE
    inputs = torch.ones(token_count, input_width, dtype=torch.float32, device="cpu")
    weight = inputs.new_ones(output_width, input_width)
    candidates = [
        partial(functional.linear, inputs, weight),
        partial(_apply_onednn_linear, inputs, _pack_weight(weight)),
    ]
    best_seconds = [math.inf] * len(candidates)
    for _ in range(_MEASUREMENT_COUNT):
        for index, multiply in enumerate(candidates):
            start_time = time.thread_time()
            multiply()
            best_seconds[index] = min(best_seconds[index], time.thread_time() - start_time)
    default_seconds, onednn_seconds = best_seconds
    return default_seconds / onednn_seconds if onednn_seconds else 1.0  # A coarse clock may not have advanced.


@cache
def is_onednn_faster() -> bool:
    """Return whether oneDNN multiplies float32 matrices faster than torch's default library on this machine.

    The measurement is cached on disk, so every process makes the same choice and gets the same rounding.
    """
    if not has_onednn():
        return False
    machine_hash = compute_hash([dict(torch.cpu.get_capabilities()), torch.__version__])
    cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(cache_directory, "hexp", f"onednn-speedup-{machine_hash}.json")
    try:
        speedup = float(path.read_text(encoding="utf-8"))
    except OSError, ValueError:
        speedup = measure_onednn_speedup()
        logger.info("oneDNN is %.2f times as fast as torch's default matrix library. Saving that in %s.", speedup, path)
        with suppress(OSError):  # Without a writable cache, each process measures for itself.
            write_json(path, speedup)
    return speedup >= _MIN_ONEDNN_SPEEDUP


class PackedLinear:
    """One or more linear layers with the same input, as one matrix product. It may hold a copy of their weights.

    Args:
        layers: The layers, whose outputs are concatenated.
        dtype: The type in which the product is computed and returned.
    """

    def __init__(self, *layers: nn.Linear, dtype: torch.dtype) -> None:
        self.dtype = dtype
        weight = layers[0].weight if len(layers) == 1 else torch.cat([layer.weight for layer in layers])
        self.weight = weight.detach().to(dtype)
        self.bias = torch.cat([layer.bias for layer in layers]).detach().to(dtype)
        if dtype == torch.float32:
            uses_onednn = is_onednn_faster()
        else:
            uses_onednn = has_onednn() and devices.supports_bfloat16(weight.device)
        if uses_onednn:
            self.weight = _pack_weight(self.weight)

    def __call__(self, inputs: Tensor, gelu: bool = False) -> Tensor:
        if self.weight.is_mkldnn:
            return _apply_onednn_linear(inputs.to(self.dtype), self.weight, self.bias, gelu)
        outputs = functional.linear(inputs.to(self.dtype), self.weight, self.bias)
        return torch.ops.aten.gelu_(outputs) if gelu else outputs


class _OneDNNLinearMode(TorchFunctionMode):
    """Routes every dense float32 `functional.linear` on the CPU through oneDNN."""

    @override
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and len(args) == 3 and not types:
            inputs, weight, bias = args
            is_dense = weight.is_cpu and weight.layout == torch.strided
            if is_dense and inputs.dtype == weight.dtype == torch.float32 and inputs.dim() > 1 and inputs.numel():
                return _apply_onednn_linear(inputs.contiguous(), weight.contiguous(), bias)
        return func(*args, **(kwargs or {}))


def wrap_with_onednn[Rows](forward: Callable[[Rows], Tensor]) -> Callable[[Rows], Tensor]:
    """Return `forward` with its linear layers computed by oneDNN, whatever the architecture."""

    def forward_with_onednn(rows: Rows) -> Tensor:
        with _OneDNNLinearMode():
            return forward(rows)

    return forward_with_onednn

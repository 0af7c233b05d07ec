"""The choice of a device, and the few operations that differ between devices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hexp.errors import InputError

PRECISIONS = ("float32", "bfloat16", "float16")


def select_device(device: str | None = None) -> torch.device:
    """Return the named device. The default is CUDA or MPS where available, or else the CPU.

    Raises:
        InputError: `device` does not exist on this machine.
    """
    if device is None:
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"The device {device!r} cannot be used here: {str(error).splitlines()[0]}") from error


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Without them the type is emulated, and slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`. On CUDA the copy does not wait for the kernels that are queued."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def seed_accelerator(device: torch.device, seed: int) -> None:
    """Seed the random generator of a CUDA or MPS `device`. The CPU's generator is not changed."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def disable_cudnn_tf32() -> Iterator[None]:
    """Run float32 convolutions and LSTMs in IEEE float32. By default cuDNN uses TF32, which has a 10-bit mantissa."""
    cudnn: Any = torch.backends.cudnn  # Its stubs lack these settings.
    operations = (cudnn.conv, cudnn.rnn)
    previous_precisions = [operation.fp32_precision for operation in operations]
    for operation in operations:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        for operation, precision in zip(operations, previous_precisions):
            operation.fp32_precision = precision


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """Use torch's other attention kernels. cuDNN's builds a plan for each new shape, and most batches have one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)

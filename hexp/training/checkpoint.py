"""The ``hexp-checkpoint`` format, from which training resumes: named state dicts, and JSON metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from hexp.errors import InputError, check_format
from hexp.migrations import migrate_checkpoint_metadata
from hexp.storage import write_atomically

FORMAT = "hexp-checkpoint"
VERSION = 3
PREPROCESSING_VERSION = 2
"""How texts become a vocabulary and a validation split. A checkpoint has neither, so both are derived again by the
version that it names. Version 1 splits by row, and reads ``<br>`` as part of a word."""
FILENAME = "checkpoint.safetensors"

type StateDict = dict[str, torch.Tensor]


def write_checkpoint(path: Path, state_dicts: Mapping[str, StateDict], metadata: Mapping[str, Any]) -> None:
    """Write `state_dicts` and `metadata` to `path` atomically. A tensor's key is ``state_dict_name/tensor_name``."""
    tensors = {
        f"{group}/{name}": tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for group, state_dict in state_dicts.items()
        for name, tensor in state_dict.items()
    }
    header = json.dumps({"format": FORMAT, "version": VERSION, **metadata})
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, metadata={"hexp": header})


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata of the checkpoint at `path` in the current version, without reading its tensors.

    Raises:
        InputError: The file is damaged, or was written by a newer release.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()["hexp"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to train from the start.") from error
    check_format(metadata, FORMAT, VERSION)
    return migrate_checkpoint_metadata(metadata)


def read_state_dicts(path: Path) -> dict[str, StateDict]:
    """Return the state dicts of the checkpoint at `path` by name, on the CPU."""
    state_dicts: dict[str, StateDict] = {}
    for key, tensor in load_file(path).items():
        group, name = key.split("/", 1)
        state_dicts.setdefault(group, {})[name] = tensor.clone()  # Otherwise it would keep the file mapped.
    return state_dicts

"""The models that `hexp.train` creates, and their directories."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from hexp.errors import InputError, wrap_parse_errors
from hexp.models.classifier import Classifier
from hexp.models.encodings.tokens import TokenEncoding, WordWindow
from hexp.models.encodings.vocabulary import VocabularyEncoding
from hexp.models.hub import ModelSource, suppress_transformers_logging
from hexp.models.loaders.options import TORCH_OPTIONS, LoadOptions
from hexp.models.loaders.transformers import apply_torch_options, build_probe_rows, build_transformer_classifier
from hexp.storage import read_json, write_atomically, write_json
from hexp.text import Pair

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FORMAT = "hexp-model"
VERSION = 2
METADATA_FILENAME = "hexp.json"
_VOCABULARY_FILENAME = "vocabulary.json"
_WEIGHTS_FILENAME = "model.safetensors"
_PROBE_WORDS = slice(2, 9)
"""The most frequent words of a vocabulary, which follow its two special tokens."""


def load_trained(options: LoadOptions) -> Classifier:
    """Load a model that `hexp.train` saved, from its directory or from the hub."""
    options.check_applicable("a model from hexp.train, which stores its own", *TORCH_OPTIONS)
    assert options.model_source is not None
    return apply_torch_options(_load_from_source(options.model_source), options)


def build_network_classifier(labels: Sequence[str], vocabulary: list[str], recipe: Mapping[str, Any]) -> Classifier:
    """Build one of `hexp.models.networks.NETWORKS` with random weights.

    Args:
        labels: The class names.
        vocabulary: The words, by token id.
        recipe: The training settings, of which ``network``, ``width`` and ``dropout`` are used.
    """
    from hexp.models.backends.network import NetworkBackend
    from hexp.models.networks import NETWORKS

    name = recipe["network"]
    module = NETWORKS[name](len(vocabulary), len(labels), recipe["width"], recipe["dropout"])
    backend = NetworkBackend(module, "single-label")
    reads_pairs = name == "decomposable-attention"
    model = Classifier(VocabularyEncoding(vocabulary, reads_pairs), backend, name, labels, "single-label")
    text = " ".join(vocabulary[_PROBE_WORDS] * 2) or "none"
    backend.probe_rows = build_probe_rows(model, [Pair(text, text) if reads_pairs else text])
    return model


def attach_metadata(model: Classifier, metadata: Mapping[str, Any]) -> Classifier:
    """Set the metadata of `model`, and the name and word window that its ``recipe`` determines. Returns `model`."""
    model.metadata = {"format": FORMAT, "version": VERSION, "labels": model.labels, **metadata}
    network_name = Path(model.recipe["network"]).name
    model.name = f"{network_name}+sffa" if model.recipe["sffa"] else network_name
    cast(TokenEncoding, model.encoding).window = WordWindow(model.recipe["max_words"], model.recipe["keep"])
    return model


def save_trained_model(model: Classifier, directory: Path) -> None:
    """Save `model` in `directory`. The metadata is written last, so a directory that has it is complete."""
    from safetensors.torch import save_file

    if isinstance(model.encoding, VocabularyEncoding):
        with write_atomically(directory / _WEIGHTS_FILENAME) as temporary_path:
            save_file(model.module.state_dict(), temporary_path)
        write_json(directory / _VOCABULARY_FILENAME, list(model.encoding.vocabulary))
    else:
        with suppress_transformers_logging():
            cast("PreTrainedModel", model.module).save_pretrained(directory)
            model.tokenizer.save_pretrained(directory)
    write_json(directory / METADATA_FILENAME, model.metadata)


def load_trained_model(directory: Path) -> Classifier:
    """Load what `save_trained_model` wrote, on the CPU.

    Raises:
        InputError: A file is missing or damaged.
    """
    return _load_from_source(ModelSource.resolve(directory))


def _load_from_source(source: ModelSource) -> Classifier:
    import torch
    from safetensors.torch import load_file

    from hexp.models.networks import NETWORKS

    message = f"The model in {source.name} is incomplete or damaged"

    def get_path(filename: str) -> Path:
        if (path := source.find_file(filename)) is None:
            raise InputError(f"{message}: {filename} is missing.")
        return path

    metadata = read_json(get_path(METADATA_FILENAME), FORMAT, VERSION)
    with wrap_parse_errors(message):
        if metadata["recipe"]["network"] not in NETWORKS:
            model = build_transformer_classifier(source.load_classifier(), source.load_tokenizer())
            return attach_metadata(model, metadata)
        vocabulary = json.loads(get_path(_VOCABULARY_FILENAME).read_bytes())
        with torch.random.fork_rng(devices=[]):
            model = build_network_classifier(metadata["labels"], vocabulary, metadata["recipe"])
        model.module.load_state_dict(load_file(get_path(_WEIGHTS_FILENAME)))
        model.module.eval()
        return attach_metadata(model, metadata)

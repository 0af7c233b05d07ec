"""Checkpoints from the Hugging Face hub or a directory. Every saved weight is loaded, or an error is raised."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from hexp.errors import InputError, import_optional_dependency

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

TIMEOUT_SECONDS = 4
CONFIG_FILENAME = "config.json"
ADAPTER_CONFIG_FILENAME = "adapter_config.json"

_CLASSIFIER_AUTO_CLASS = "AutoModelForSequenceClassification"
_OTHER_TASKS = {
    ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"): "does not classify whole texts",
    ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"): (
        "is a language model. To prompt it as a classifier, pass task='prompt', labels= and template="
    ),
}
_UNUSED_WEIGHT_PATTERN = re.compile(r"(^|\.)(pooler\.dense\.\w+|position_ids|masked_bias|attn\.bias|version)$")
"""What older releases of transformers saved but never read: RoBERTa's pooler, and constant buffers."""
_OUTPUT_LAYER_WEIGHTS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
_DEFAULT_INITIALIZER_RANGE = 0.02
_MAX_LISTED_WEIGHTS = 3
_LOAD_YOURSELF = "Load it with its own class, and pass the module with `tokenizer`."


def get_hub_status(path: str = "") -> int | None:
    """Return the hub's HTTP status for `path`, or None if the hub is unreachable or offline mode is on.

    The hub's own clients retry for minutes before they fail, so callers check this first.
    """
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        return None
    try:
        return get_session().head(f"{constants.ENDPOINT}/{path}", timeout=TIMEOUT_SECONDS).status_code
    except Exception:  # The HTTP library, and so its exceptions, change between releases of the hub's client.
        return None


@contextmanager
def suppress_transformers_logging(keep_progress_bars: bool = False) -> Iterator[None]:
    """Hide transformers' reports on loading and saving. `ModelSource` raises an error for what matters in them."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not keep_progress_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


class _LoadedModule(NamedTuple):
    """A module, the names of its randomly initialized weights, and the names of saved weights that it does not use."""

    module: PreTrainedModel
    missing: set[str]
    unexpected: set[str]


@dataclass(frozen=True)
class ModelSource:
    """A directory, or one commit of a repository on the hub.

    Attributes:
        name: The directory's path, or the repository's name.
        is_local: Whether `name` is a directory.
        revision: The commit from which every file is read. It is None for a directory.
        offline: Whether only the disk is read.
        allow_pickle: Whether pickled files from the hub may be read.
    """

    name: str
    is_local: bool
    revision: str | None = None
    offline: bool = True
    allow_pickle: bool = False
    _paths: dict[str, Path | None] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def resolve(cls, source: str | os.PathLike[str], revision: str | None = None, allow_pickle: bool = False) -> Self:
        """Locate a model. While the hub answers, it is asked for the newest commit of `revision`.

        Args:
            source: A directory, or a name on the hub.
            revision: A branch, tag or commit on the hub.
            allow_pickle: Whether pickled files from the hub may be read.

        Raises:
            InputError: There is no such model.
        """
        path = Path(source).expanduser()
        if path.is_dir():
            if revision is not None:
                raise InputError(f"`revision` applies to a name on the hub, and {path} is a directory.")
            return cls(str(path), is_local=True, allow_pickle=allow_pickle)
        if not isinstance(source, str) or source.startswith((".", "~")) or path.is_absolute() or path.is_file():
            raise _create_no_model_error(path)
        status = get_hub_status()
        offline = status is None or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        unpinned = cls(source, is_local=False, revision=revision, offline=offline, allow_pickle=allow_pickle)
        for filename in (CONFIG_FILENAME, ADAPTER_CONFIG_FILENAME, "hexp.json"):
            if config_path := unpinned.find_file(filename):
                return replace(unpinned, revision=config_path.parent.name)  # The cache names a snapshot by its commit.
        if offline:
            raise InputError(
                f"Cannot load the model {source!r}: it is not a directory or in the cache, and the Hugging Face hub is "
                "unreachable."
            )
        raise InputError(
            f"Cannot load the model {source!r}: it is not a directory, and the hub has no config.json for it."
        )

    @property
    def _hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "local_files_only": self.offline}

    def _look_up_cache(self, filename: str) -> object:
        """Return the cached file's path as a string, None if unknown, or a sentinel if it is known to be absent."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.name, filename, revision=self.revision)

    def find_file(self, filename: str) -> Path | None:
        """Return the local path of one of the model's files, downloading it if needed, or None if it does not exist.

        Raises:
            InputError: The hub failed, so it is unknown whether the file exists.
        """
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.exists() else None
        if filename not in self._paths:
            with self.wrap_errors():
                self._paths[filename] = self._download_file(filename)
        return self._paths[filename]

    def _download_file(self, filename: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        is_pinned = re.fullmatch(r"[0-9a-f]{40}", self.revision or "") is not None
        cached = self._look_up_cache(filename)
        if self.offline or (is_pinned and cached is not None):
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, filename, **self._hub_options))
        except EntryNotFoundError as error:
            # The client raises this for any failed request. A mirror's plain 404 shows only in the cause.
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) != HTTPStatus.NOT_FOUND:
                raise
            return None

    def download(self) -> Self:
        """Return the source as a directory, downloading every file of a repository."""
        if self.is_local:
            return self
        from huggingface_hub import snapshot_download

        with self.wrap_errors():
            return self.resolve(snapshot_download(self.name, **self._hub_options))

    def check_pickle_allowed(self, description: str) -> None:
        """Raise `InputError` if the files in `description` are on the hub and `allow_pickle` was not passed."""
        if not (self.is_local or self.allow_pickle):
            raise InputError(
                f"{self.name} stores {description} as a pickle, which can run code when it is read. If you trust the "
                "repository, pass allow_pickle=True to hexp.load, or download it and pass the directory."
            )

    @contextmanager
    def wrap_errors(self) -> Iterator[None]:
        """Convert any exception of a loading library into an `InputError` that names the model."""
        try:
            yield
        except InputError, MemoryError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            if error.__cause__ is not None:
                cause += " " + str(error.__cause__).strip().partition("\n")[0]
            raise InputError(
                f"Cannot load the model {self.name!r}: {type(error).__name__}: {cause}{self._describe_lfs_pointer()}"
            ) from error

    def _describe_lfs_pointer(self) -> str:
        prefix = b"version https://git-lfs"
        paths = Path(self.name).iterdir() if self.is_local else ()
        for path in filter(Path.is_file, paths):
            with path.open("rb") as file:
                if file.read(len(prefix)) == prefix:
                    return f" {path.name} is a Git LFS pointer. Run `git lfs pull` in that directory."
        return ""

    def load_config(self) -> PreTrainedConfig:
        """Return the model's configuration. Code in the repository is never run."""
        from transformers import AutoConfig

        if self.find_file(CONFIG_FILENAME) is None:
            raise _create_no_model_error(self.name)
        with self.wrap_errors(), suppress_transformers_logging():
            return AutoConfig.from_pretrained(self.name, trust_remote_code=False, **self._hub_options)

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Return the model's tokenizer."""
        from transformers import AutoTokenizer

        with self.wrap_errors(), suppress_transformers_logging():
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False, **self._hub_options)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"{self.name} has no tokenizer files. Save them there with tokenizer.save_pretrained.")
        return tokenizer

    def _has_only_safetensors(self) -> bool:
        """Return whether every weight file that transformers would read is in the safetensors format."""
        if explicit_filename := getattr(self.load_config(), "transformers_weights", None):
            return explicit_filename.endswith(".safetensors")
        if self.find_file("model.safetensors"):
            return True
        if (index_path := self.find_file("model.safetensors.index.json")) is None:
            return False
        with self.wrap_errors():
            shard_names = json.loads(index_path.read_bytes())["weight_map"].values()
            return all(name.endswith(".safetensors") for name in shard_names)

    def _load_module(self, class_name: str, **config_overrides: object) -> _LoadedModule:
        """Load the checkpoint in float32 with the class `class_name` of transformers."""
        import transformers

        if self.find_file(ADAPTER_CONFIG_FILENAME):
            raise InputError(f"{self.name} is a PEFT adapter. Load it with peft, and pass the module with `tokenizer`.")
        if not self.is_local and not self._has_only_safetensors():
            self.check_pickle_allowed("its weights")
        with self.wrap_errors(), suppress_transformers_logging(keep_progress_bars=self._may_download_weights()):
            module, report = getattr(transformers, class_name).from_pretrained(
                self.name,
                dtype="float32",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                trust_remote_code=False,
                **self._hub_options,
                **config_overrides,
            )
        missing = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        unexpected = {name for name in report["unexpected_keys"] if not _UNUSED_WEIGHT_PATTERN.search(name)}
        return _LoadedModule(module, missing, unexpected)

    def _may_download_weights(self) -> bool:
        return not self.offline and not isinstance(self._look_up_cache("model.safetensors"), str)

    def _check_weights(self, missing: Collection[str], unexpected: Collection[str]) -> None:
        if missing:
            raise InputError(
                f"{self.name} lacks weights that the model needs, or has them in another shape: "
                f"{_format_names(missing)}. They would be random. Save the complete model, or pass it with `tokenizer`."
            )
        if unexpected:
            raise InputError(
                f"{self.name} has weights that its class in transformers does not use: {_format_names(unexpected)}. "
                f"Without them it is another model. {_LOAD_YOURSELF}"
            )

    def _get_saved_architecture(self) -> str:
        return (self.load_config().architectures or [""])[0]

    def _check_complete(self, loaded: _LoadedModule) -> PreTrainedModel:
        """Return the module, if it has the saved class and exactly the saved weights."""
        saved_class = self._get_saved_architecture()
        loaded_class = type(loaded.module).__name__
        if saved_class.casefold() not in ("", loaded_class.casefold()):
            raise InputError(
                f"{self.name} was saved as a {saved_class}, and would be loaded as a {loaded_class}, which may compute "
                f"other outputs. {_LOAD_YOURSELF}"
            )
        self._check_weights(loaded.missing, loaded.unexpected)
        return loaded.module

    def load_classifier(self) -> PreTrainedModel:
        """Return the saved sequence classifier.

        Raises:
            InputError: The checkpoint has another class, lacks weights, or has weights that would be dropped.
        """
        saved_class = self._get_saved_architecture()
        for suffixes, description in _OTHER_TASKS.items():
            if saved_class.endswith(suffixes):
                raise InputError(f"{self.name} was saved as a {saved_class}, which {description}.")
        if _CLASSIFIER_AUTO_CLASS in getattr(self.load_config(), "auto_map", {}):
            raise InputError(f"{self.name} defines its classifier in remote code, which is never run. {_LOAD_YOURSELF}")
        loaded = self._load_module(_CLASSIFIER_AUTO_CLASS)
        if any(name.endswith(_OUTPUT_LAYER_WEIGHTS) for name in loaded.missing) and "Classif" not in saved_class:
            raise InputError(
                f"{self.name} has no trained classification head: it was saved as a {saved_class or 'base model'}. "
                "Load a fine-tuned classifier, or create one with hexp.train. For a custom head, pass the module."
            )
        return self._check_complete(loaded)

    def load_language_model(self) -> PreTrainedModel:
        """Return the saved causal or encoder-decoder language model, with the checks of `load_classifier`."""
        is_encoder_decoder = self.load_config().is_encoder_decoder
        auto_class = "AutoModelForSeq2SeqLM" if is_encoder_decoder else "AutoModelForCausalLM"
        return self._check_complete(self._load_module(auto_class))

    def check_encoder_weights(self, class_name: str) -> None:
        """Raise `InputError` unless the checkpoint has exactly the weights of a headless class, its pooler aside."""
        self._check_base_weights(self._load_module(class_name))

    def _check_base_weights(self, loaded: _LoadedModule) -> None:
        """Check the weights that belong to the base model. Those of heads and of the pooler may differ."""
        module = loaded.module
        submodule_names = {name for name, _ in module.base_model.named_children()} - {"pooler"}

        def is_in_base_model(name: str) -> bool:
            return name.removeprefix(f"{module.base_model_prefix}.").partition(".")[0] in submodule_names

        self._check_weights(
            set(filter(is_in_base_model, loaded.missing)), set(filter(is_in_base_model, loaded.unexpected))
        )

    def _load_base_for_labels(self, labels: Sequence[str]) -> _LoadedModule:
        label_ids = {label: index for index, label in enumerate(labels)}
        loaded = self._load_module(_CLASSIFIER_AUTO_CLASS, id2label=dict(enumerate(labels)), label2id=label_ids)
        self._check_base_weights(loaded)
        return loaded

    def load_classifier_with_new_head(self, labels: Sequence[str]) -> PreTrainedModel:
        """Return the saved base model under a randomly initialized output layer, for training.

        Args:
            labels: The new class names.

        Raises:
            InputError: The base model lacks weights, or has weights that would be dropped.
        """
        from torch import nn

        module, missing, _ = self._load_base_for_labels(labels)
        output_layers = [
            (name, layer)
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Linear) and layer.out_features == len(labels)
        ]
        name, layer = output_layers[-1]
        if f"{name}.weight" not in missing:
            nn.init.normal_(layer.weight, std=getattr(module.config, "initializer_range", _DEFAULT_INITIALIZER_RANGE))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        return module

    def load_adapter(self, output: str | None) -> tuple[nn.Module, ModelSource]:
        """Load a PEFT adapter on its base model.

        Args:
            output: The caller's output type. It is required where no saved configuration describes the head.

        Returns:
            The module, and the source that has its tokenizer.

        Raises:
            InputError: A weight is in neither the adapter nor its base, or the output type is unknown.
        """
        import transformers

        peft = import_optional_dependency("peft", "peft")
        if self.find_file("adapter_model.safetensors") is None:
            self.check_pickle_allowed("its adapter")
            self.find_file("adapter_model.bin")
        config_path = self.find_file(ADAPTER_CONFIG_FILENAME)
        assert config_path is not None
        directory = str(config_path.parent)
        with self.wrap_errors():
            adapter_config = peft.PeftConfig.from_pretrained(directory)
            weights = peft.utils.load_peft_weights(directory, device="cpu")
        if adapter_config.task_type not in ("SEQ_CLS", None) or not adapter_config.base_model_name_or_path:
            raise InputError(
                f"{self.name} is not a classifier's adapter that names its base model. Load it with peft, and pass the "
                "module with `tokenizer` (and for a language model, task='prompt')."
            )
        base = self.resolve(adapter_config.base_model_name_or_path, adapter_config.revision, self.allow_pickle)
        base_class = base._get_saved_architecture()
        if base_class and not hasattr(transformers, base_class):
            raise InputError(f"The base model {base.name} was saved as a custom {base_class}. {_LOAD_YOURSELF}")

        has_config = self.find_file(CONFIG_FILENAME) is not None
        config = (self if has_config else base).load_config()
        labels = get_config_labels(config) or []
        weights = {name.removeprefix("base_model.model."): weight for name, weight in weights.items()}
        head_weights = {name: weight for name, weight in weights.items() if name.endswith(_OUTPUT_LAYER_WEIGHTS)}
        class_count = min(map(len, head_weights.values()), default=len(labels))
        has_labels = class_count == len(labels)
        default_labels = [f"LABEL_{index}" for index in range(class_count)]
        if not has_labels:
            labels = default_labels
        module, missing, _ = base._load_base_for_labels(labels)
        self._check_weights(missing - weights.keys(), ())
        # The base model's configuration does not say with which loss, or on which classes, a head was trained again.
        base_weights = module.state_dict()
        keeps_base_head = all(
            name in base_weights and base_weights[name].equal(weight.float()) for name, weight in head_weights.items()
        )
        describes_head = has_labels and (has_config or keeps_base_head)
        if output is None and not describes_head and len(labels) > 1:
            raise InputError(
                f"The adapter {self.name} does not record whether its {len(labels)} outputs take a softmax or "
                "sigmoids. Pass output='single-label' or output='multi-label', or save config.json beside it."
            )
        module.config.problem_type = config.problem_type if describes_head else None
        if not describes_head:
            module.config.id2label = dict(enumerate(default_labels))
            module.config.label2id = {label: index for index, label in enumerate(default_labels)}
        with self.wrap_errors(), suppress_transformers_logging():
            adapted = peft.PeftModel.from_pretrained(module, directory, strict_adapter_check="error")
        return adapted.eval(), self if self.find_file("tokenizer_config.json") else base


def get_config_labels(config: PreTrainedConfig | None) -> list[str] | None:
    """Return the class names of a transformers configuration in column order, if it has any."""
    names = getattr(config, "id2label", None)
    return [name for _, name in sorted(names.items())] if names else None


def _format_names(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:_MAX_LISTED_WEIGHTS])
    omitted_count = len(names) - _MAX_LISTED_WEIGHTS
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def _create_no_model_error(source: Path | str) -> InputError:
    return InputError(
        f"{source} is not a model directory: it must contain config.json (from save_pretrained) or hexp.json (from a "
        "finished hexp.train)."
    )

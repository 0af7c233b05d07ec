"""`hexp.train`: input validation, the output directory, and the construction of the untrained model."""

import hashlib
import os
from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from hexp.errors import InputError, check_choice, warn_user
from hexp.models import hub
from hexp.models.classifier import Classifier, UnseenWords
from hexp.models.devices import select_device, supports_bfloat16
from hexp.models.encodings.base import TokenRow
from hexp.models.encodings.tokens import WordWindow
from hexp.models.encodings.vocabulary import build_vocabulary
from hexp.models.loaders import trained
from hexp.models.loaders.transformers import build_transformer_classifier
from hexp.models.networks import NETWORKS
from hexp.progress import show_progress
from hexp.storage import acquire_write_lock, check_settings_unchanged, compute_hash, read_json
from hexp.text import Text, to_list, validate_text
from hexp.training import checkpoint
from hexp.training.config import MIN_DEFAULT_BATCH_SIZE, Recipe, make_recipe
from hexp.training.loss import get_sffa_layers
from hexp.training.trainer import Examples, Trainer, find_best_epoch

_ENCODER_HASH = "encoder_hash"
_ENCODER_FILE_PATTERNS = ("*model*.safetensors", "*model*.bin", "config.json", "tokenizer.json")
_SAVING_MARKER = ".saving"
"""A file that exists while the finished model is written, so that a rerun may replace an incomplete one."""
_NEAR_CHANCE_ERROR_RATIO = 0.85
"""A model is near chance if its error rate exceeds this fraction of the majority class baseline's."""
_FEW_STEPS_PER_EPOCH = 50


class NearChanceWarning(UserWarning):
    """The trained model is hardly more accurate than always predicting the most frequent class."""


class _Dataset(NamedTuple):
    texts: list[Text]
    class_names: list[str]
    class_indices: np.ndarray


def train(
    network: str | os.PathLike[str],
    texts: Iterable[str | tuple[str, str]],
    labels: Iterable[str | int],
    *,
    sffa: bool = False,
    out: str | os.PathLike[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
    **options: Any,
) -> Classifier:
    """Train a classifier that every method can explain.

    Args:
        network: ``cnn``, ``attbilstm``, ``decomposable-attention`` (for pairs), or the hub name or directory of a
            pretrained encoder, which gets a new output layer.
        texts: Strings, or pairs of strings.
        labels: A class name or an integer for each text.
        sffa: Add the embedding loss (Equation 2 of Babiker et al.), which the method ``sffa`` requires.
        out: The output directory. Repeating the call resumes from its checkpoint, or loads the finished model.
        device: The torch device. The default is CUDA or MPS where available.
        precision: ``float32``, or ``bfloat16`` for mixed precision, which is the default for a pretrained encoder on
            hardware that supports it. The weights are float32 in both cases.
        **options: Any of `lam`, `sffa_target`, `warmup_steps`, `scored`, `max_words`, `keep`, `epochs`, `patience`,
            `validation`, `batch_size`, `learning_rate`, `embedding_rate`, `schedule`, `lr_warmup`, `dropout`, `width`,
            `vocabulary` and `seed`. ``docs/training.md`` describes them.

    Returns:
        The model at its best epoch on the validation split. Its `history` has the metrics of every epoch.

    Raises:
        InputError: An argument is invalid, training diverges, or `out` holds other files or other settings.
    """
    check_choice("precision", precision or "float32", ("float32", "bfloat16"))
    dataset = _validate_dataset(texts, labels)
    recipe = make_recipe(os.fspath(network), sffa, options, len(dataset.texts))
    data_hash = compute_hash([dataset.texts, dataset.class_names, dataset.class_indices.tolist()])
    settings = {**recipe.to_dict(), "data": data_hash}
    if encoder_hash := _hash_local_encoder(recipe.network):
        settings[_ENCODER_HASH] = encoder_hash
    torch_device = select_device(device)
    if precision is None:
        precision = "bfloat16" if recipe.network not in NETWORKS and supports_bfloat16(torch_device) else "float32"

    def fit(checkpoint_path: Path | None) -> Classifier:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            return _fit_model(
                recipe, dataset, settings, device=torch_device, precision=precision, checkpoint_path=checkpoint_path
            )

    directory = None if out is None else Path(out).expanduser()
    if directory is None:
        model = fit(None)
    elif _check_output_directory(directory, settings):
        model = trained.load_trained_model(directory)
        model.module.to(torch_device)
    else:
        checkpoint_path = directory / checkpoint.FILENAME
        with acquire_write_lock(checkpoint_path):
            model = fit(checkpoint_path)
            (directory / _SAVING_MARKER).touch()
            trained.save_trained_model(model, directory)
            (directory / _SAVING_MARKER).unlink()
            checkpoint_path.unlink(missing_ok=True)
    _warn_if_near_chance(model, recipe, dataset.class_indices)
    return model


def _check_output_directory(directory: Path, settings: dict[str, Any]) -> bool:
    """Create `directory`, or check that what it holds was made with `settings`. Return whether that is finished."""
    metadata_path = directory / trained.METADATA_FILENAME
    checkpoint_path = directory / checkpoint.FILENAME
    if metadata_path.exists():
        _check_same_training(directory, read_json(metadata_path, trained.FORMAT, trained.VERSION)["recipe"], settings)
        return True
    if checkpoint_path.exists():
        _check_same_training(directory, checkpoint.read_metadata(checkpoint_path)["identity"], settings)
    elif any(directory.glob("[!.]*")) and not (directory / _SAVING_MARKER).exists():
        raise InputError(f"`out` ({directory}) already holds other files. Pass a new or empty directory.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the directory `out` ({directory}): {error.strerror}.") from error
    return False


def _check_same_training(directory: Path, saved_settings: dict[str, Any], settings: dict[str, Any]) -> None:
    """Raise `InputError` if a setting differs. An earlier format, or a deleted encoder, has no hash to compare."""
    check_settings_unchanged(directory, saved_settings | {_ENCODER_HASH: None}, settings | {_ENCODER_HASH: None})
    saved_hash, current_hash = saved_settings.get(_ENCODER_HASH), settings.get(_ENCODER_HASH)
    if saved_hash and current_hash and saved_hash != current_hash:
        raise InputError(
            f"The encoder in {settings['network']} is not the one from which `out` ({directory}) was trained. Pass a "
            "new `out` to train from this encoder, or open a finished model with `hexp.load`."
        )


def _hash_local_encoder(network: str) -> str | None:
    """Return a hash of the model files in the directory `network`, or None if it has none."""
    if network in NETWORKS:
        return None
    digests = []
    for pattern in _ENCODER_FILE_PATTERNS:
        for path in sorted(Path(network).expanduser().glob(pattern)):
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return compute_hash(digests) if digests else None


def _validate_dataset(texts: object, labels: object) -> _Dataset:
    text_list = to_list(texts, "texts")
    label_list = to_list(labels, "labels")
    if len(text_list) != len(label_list):
        raise InputError(f"There are {len(text_list)} texts and {len(label_list)} labels. Each text needs one label.")
    if not text_list:
        raise InputError("There are no texts to train on.")
    for index, (text, label) in enumerate(zip(text_list, label_list)):
        try:
            text_list[index] = validate_text(text)
        except InputError as error:
            raise InputError(f"texts[{index}]: {error}") from None
        if isinstance(label, float) and label.is_integer():
            label_list[index] = int(label)
        elif isinstance(label, str) and label.strip():
            label_list[index] = label.strip()
        elif not isinstance(label, Integral | np.bool_):
            raise InputError(f"labels[{index}] is {label!r}. A label must be a name or an integer.")
    if len({isinstance(text, str) for text in text_list}) > 1:
        raise InputError("`texts` must not mix single strings and pairs.")
    if len({isinstance(label, str) for label in label_list}) > 1:
        raise InputError("`labels` must not mix names and integers.")
    classes, class_indices = np.unique(label_list, return_inverse=True)
    class_names = list(map(str, classes))
    if len({name.casefold() for name in class_names}) < len(class_names):
        raise InputError(f"Some `labels` differ only in case: {class_names}. Spell each class one way.")
    if len(class_names) < 2:
        raise InputError(f"`labels` has only one class, {class_names[0]!r}. Training needs at least two.")
    _check_no_missing_labels(class_names)
    return _Dataset(text_list, class_names, class_indices)


def _check_no_missing_labels(class_names: Sequence[str]) -> None:
    """Reject a value with which data sets mark an unlabelled row, since it would be trained as a class."""
    names = set(class_names)
    advice = "Remove the rows that have no label, or give the classes other names."
    if names == {"-1", "0", "1"}:
        warn_user(f"The label -1 is trained as a class, but many data sets use it for a missing label. {advice}")
    elif markers := names & {"nan", "<NA>", *(["-1"] if names > {"0", "1"} and "-2" not in names else [])}:
        raise InputError(f"`labels` has {min(markers)!r}, which marks a missing label. {advice}")


def select_validation_rows(
    texts: Sequence[Hashable], class_indices: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Return booleans that select `fraction` of each class's distinct texts at random, with all their copies.

    At least one text of each class is left for training.
    """
    rng = np.random.default_rng(seed)
    first_row_by_text: dict[Hashable, int] = {}
    first_rows = np.array([first_row_by_text.setdefault(text, row) for row, text in enumerate(texts)])
    is_first_copy = first_rows == np.arange(len(texts))
    is_validation = np.zeros(len(texts), dtype=bool)
    for class_index in np.unique(class_indices[is_first_copy]):
        row_indices = rng.permutation(np.flatnonzero(is_first_copy & (class_indices == class_index)))
        row_count = min(len(row_indices) - 1, int(np.ceil(fraction * len(row_indices))))
        is_validation[row_indices[:row_count]] = True
    return is_validation[first_rows]


def _build_encoder_classifier(recipe: Recipe, class_names: list[str]) -> Classifier:
    """Load a pretrained encoder, with a new output layer."""
    try:
        source = hub.ModelSource.resolve(recipe.network)
        module = source.load_classifier_with_new_head(class_names)
        tokenizer = source.load_tokenizer()
    except InputError as error:
        raise InputError(f"{error} Besides a pretrained encoder, `network` may be {', '.join(NETWORKS)}.") from error
    if tokenizer.pad_token_id is None:
        raise InputError(f"{recipe.network} has no pad token. Fine-tune an encoder, such as BERT or RoBERTa.")
    module.config.problem_type = "single_label_classification"
    model = build_transformer_classifier(module, tokenizer)
    embedding, head = get_sffa_layers(model)
    if recipe.sffa and head.in_features != embedding.embedding_dim:
        raise InputError(
            f"`sffa=True` needs embeddings as wide as the output layer. In {recipe.network} their widths are "
            f"{embedding.embedding_dim} and {head.in_features}."
        )
    # Centring changes no probability. Without it, the embedding loss pulls frequent words toward the classes' mean.
    head.weight.data -= head.weight.data.mean(0)
    return model


def _tokenize_texts(model: Classifier, texts: Sequence[Text]) -> list[TokenRow]:
    """Return one row for each text, and warn if the model's limit on tokens truncates any."""
    max_tokens = getattr(model.encoding, "max_tokens", None)
    rows: list[TokenRow] = []
    truncated_count = 0
    with show_progress("tokenizing", len(texts), "text") as advance:
        for text in texts:
            row = cast(TokenRow, model.encoding.build_rows(text)[0])
            rows.append(row)
            # Checking tokenizes the text again, so rows that are well below the limit are skipped.
            if max_tokens is not None and row.shape[1] > max_tokens // 2:
                truncated_count += model.encoding.is_truncated(text)
            advance(1)
    if truncated_count:
        warn_user(
            f"{truncated_count:,} of {len(texts):,} texts exceed the {max_tokens:,} tokens that {model.name} reads, so "
            "they are truncated in training and in prediction. Pass `max_words` and `keep` to choose the words.",
            UnseenWords,
        )
    return rows


def _fit_model(
    recipe: Recipe,
    dataset: _Dataset,
    settings: dict[str, Any],
    *,
    device: torch.device,
    precision: str,
    checkpoint_path: Path | None,
) -> Classifier:
    """Build a model and train it. This reseeds torch's global generators."""
    preprocessing_version = checkpoint.PREPROCESSING_VERSION
    if checkpoint_path is not None and checkpoint_path.exists():
        preprocessing_version = checkpoint.read_metadata(checkpoint_path)["preprocessing"]
    is_validation = select_validation_rows(dataset.texts, dataset.class_indices, recipe.validation, recipe.seed)
    if preprocessing_version == 1 or not is_validation.any():  # A toy data set may repeat one text for each class.
        row_indices = range(len(dataset.texts))
        is_validation = select_validation_rows(row_indices, dataset.class_indices, recipe.validation, recipe.seed)
    torch.manual_seed(recipe.seed)
    if recipe.network in NETWORKS:
        training_texts = [dataset.texts[index] for index in np.flatnonzero(~is_validation)]
        window = WordWindow(recipe.max_words, recipe.keep)
        vocabulary = build_vocabulary(training_texts, window, recipe.vocabulary, reads_tags=preprocessing_version == 1)
        model = trained.build_network_classifier(dataset.class_names, vocabulary, settings)
    else:
        model = _build_encoder_classifier(recipe, dataset.class_names)
    trained.attach_metadata(model, {"recipe": settings})
    model.module.to(device)
    rows = _tokenize_texts(model, dataset.texts)

    def select_examples(is_selected: np.ndarray) -> Examples:
        return Examples([rows[index] for index in np.flatnonzero(is_selected)], dataset.class_indices[is_selected])

    trainer = Trainer(
        model,
        recipe,
        training_examples=select_examples(~is_validation),
        validation_examples=select_examples(is_validation),
        precision=precision,
        checkpoint_path=checkpoint_path,
        preprocessing_version=preprocessing_version,
    )
    model.metadata["history"] = trainer.fit()
    return model


def _warn_if_near_chance(model: Classifier, recipe: Recipe, class_indices: np.ndarray) -> None:
    text_count = len(class_indices)
    accuracy = find_best_epoch(model.history).get("validation_accuracy")
    baseline_accuracy = np.bincount(class_indices).max() / text_count
    if accuracy is None or 1 - accuracy <= _NEAR_CHANCE_ERROR_RATIO * (1 - baseline_accuracy):
        return
    remedies = [f"use more than {text_count:,} texts"]
    if recipe.schedule != "plateau":
        remedies.append("leave out `epochs`, so that training lasts while validation improves")
    if text_count < _FEW_STEPS_PER_EPOCH * recipe.batch_size and recipe.batch_size > MIN_DEFAULT_BATCH_SIZE:
        remedies.append("lower `batch_size`")
    if recipe.max_words is not None:
        remedies.append("raise `max_words`")
    if recipe.sffa:
        remedies.append("raise `lam` (to 0.1, for example)")
    if recipe.network in NETWORKS:
        remedies.append("start from a pretrained encoder")
    warn_user(
        f"{model.name} is near chance: its validation accuracy is {accuracy:.2f}, and always predicting the most "
        f"frequent class gives {baseline_accuracy:.2f}. Its explanations will mean little. Check the labels; or "
        f"{'; or '.join(remedies)}. A changed call needs a new `out` directory.",
        NearChanceWarning,
    )

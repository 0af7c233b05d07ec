"""Loaders for torch modules with a Hugging Face tokenizer: checkpoints, adapters, pipelines and cross-encoders."""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from scipy.special import expit, softmax

from hexp.errors import InputError
from hexp.models.classifier import Classifier
from hexp.models.encodings.base import TOKEN_IDS, TokenRow
from hexp.models.encodings.strings import RetokenizedEncoding
from hexp.models.encodings.subwords import HypothesisEncoding, SubwordEncoding, WindowEncoding
from hexp.models.hub import get_config_labels, suppress_transformers_logging
from hexp.models.loaders.options import TORCH_OPTIONS, LoadOptions
from hexp.models.loaders.verification import (
    PAIR_PROBE,
    TEXT_PROBES,
    WRAP_ADVICE,
    Reference,
    build_long_pairs,
    build_long_text,
    filter_encodable,
    verify_outputs,
    wrap_probe_errors,
)
from hexp.text import Pair, Text, get_segments, join_segments, split_text

if TYPE_CHECKING:
    from torch import nn
    from transformers import Pipeline, PreTrainedModel, PreTrainedTokenizerBase

    from hexp.models.backends.torch_backend import TorchBackend
    from hexp.models.backends.transformer import TransformerBackend

_CLASSIFIER_OPTIONS = (*TORCH_OPTIONS, "labels", "output", "windows")
_OUTPUTS_BY_PIPELINE_FUNCTION = {"softmax": "single-label", "sigmoid": "multi-label", "none": "regression"}
_PIPELINE_FUNCTIONS_BY_OUTPUT = {output: name for name, output in _OUTPUTS_BY_PIPELINE_FUNCTION.items()}
_DEFAULT_HYPOTHESIS = "This example is {}."
_UNLIMITED_TOKENS = 10**9
"""A tokenizer without a limit reports a ``model_max_length`` of at least this."""
_MAX_FORWARD_PROBE_TOKENS = 1024
"""A model with a higher limit is run on a text of only this length, which bounds the time and memory to load it."""
_MAX_TOKENIZED_PROBE_TOKENS = 8192
"""The same for a probe that is only tokenized."""
_DEFAULT_TRUNCATION = "longest_first"


class Truncation(NamedTuple):
    """How a pipeline or cross-encoder truncates. `max_length` is None if it does not."""

    max_length: int | None
    strategy: str = _DEFAULT_TRUNCATION


def load_module(options: LoadOptions) -> Classifier:
    """Load a sequence classifier from a checkpoint, or wrap any torch module with its tokenizer."""
    options.check_applicable("a classifier without `task`", "tokenizer", *_CLASSIFIER_OPTIONS)
    return _load_verified_module(options, *get_module_and_tokenizer(options))


def load_adapter(options: LoadOptions) -> Classifier:
    """Load a PEFT adapter's checkpoint. A PEFT model in memory goes to `load_module`."""
    options.check_applicable("a classifier without `task`", "tokenizer", *_CLASSIFIER_OPTIONS)
    assert options.model_source is not None
    module, tokenizer_source = options.model_source.load_adapter(options.output)
    model = _load_verified_module(options, module, options.tokenizer or tokenizer_source.load_tokenizer())
    model.name = options.model_source.name
    return model


def _load_verified_module(options: LoadOptions, module: nn.Module, tokenizer: PreTrainedTokenizerBase) -> Classifier:
    labels = options.resolve_labels(get_config_labels(getattr(module, "config", None)))
    model = build_transformer_classifier(_move_checkpoint(module, options), tokenizer, labels, options.output)
    _verify_module(model, options)
    return _apply_classifier_options(model, options)


def load_pipeline(options: LoadOptions) -> Classifier:
    """Wrap a text-classification pipeline. Its module is called directly, with the pipeline's settings."""
    options.check_applicable("a pipeline without `task`", *_CLASSIFIER_OPTIONS)
    pipeline = options.source
    config = pipeline.model.config
    activation_name = getattr(pipeline._postprocess_params.get("function_to_apply"), "value", "")
    if not activation_name and config.num_labels == 1 and config.problem_type != "regression":
        activation_name = "sigmoid"
    truncation = _get_pipeline_truncation(pipeline)
    # A window needs a length. If the pipeline has none, it is the tokenizer's limit.
    uses_tokenizer_limit = options.windows is not None and truncation.max_length is None
    model = build_transformer_classifier(
        pipeline.model,
        pipeline.tokenizer,
        labels=options.resolve_labels(get_config_labels(config)),
        output=options.output or _OUTPUTS_BY_PIPELINE_FUNCTION.get(activation_name),
        truncation=None if uses_tokenizer_limit else truncation,
    )
    call_options = {"function_to_apply": _PIPELINE_FUNCTIONS_BY_OUTPUT[options.output]} if options.output else {}

    def compute_reference(text: Text) -> np.ndarray:
        (results,) = pipeline([_to_pipeline_input(text)], top_k=None, **call_options)
        scores = {result["label"]: result["score"] for result in results}
        return np.array([scores.get(label, np.nan) for label in get_config_labels(config) or ()])

    _verify_pipeline(model, compute_reference, truncation, [*TEXT_PROBES, PAIR_PROBE, *_build_long_probes(model)])
    _verify_pipeline_truncation(model, pipeline, truncation)
    return _apply_classifier_options(model, options)


def load_cross_encoder(options: LoadOptions) -> Classifier:
    """Wrap a ``CrossEncoder``. Unless it has a sigmoid, several logits get a softmax, as with ``apply_softmax``."""
    from torch import nn

    options.check_applicable("a CrossEncoder", *_CLASSIFIER_OPTIONS)
    encoder = options.source
    has_sigmoid = isinstance(encoder.activation_fn, nn.Sigmoid)
    output = "single-label" if encoder.num_labels > 1 else "regression"
    model = build_transformer_classifier(
        encoder.model,
        encoder.tokenizer,
        labels=options.resolve_labels(get_config_labels(encoder.model.config)),
        output=options.output or ("multi-label" if has_sigmoid else output),
        truncation=Truncation(encoder.max_seq_length),
    )

    def compute_reference(text: Text) -> np.ndarray:
        activation = nn.Identity() if options.output else None
        (scores,) = encoder.predict([list(text)], activation_fn=activation, show_progress_bar=False)
        scores = np.atleast_1d(scores)
        return scores if has_sigmoid and not options.output else _apply_activation(scores, model.output)

    with wrap_probe_errors(model.name):
        compute_reference(PAIR_PROBE)
    long_pairs = [pair for text in _build_long_probes(model) for pair in build_long_pairs(text)]
    verify_outputs(model, compute_reference, [PAIR_PROBE, Pair(*TEXT_PROBES), *long_pairs])
    return _apply_classifier_options(model, options)


def load_zero_shot(options: LoadOptions) -> Classifier:
    """Load an NLI model that reads the text beside one hypothesis for each label."""
    is_pipeline = options.is_instance("transformers.pipelines", "ZeroShotClassificationPipeline")
    options.check_applicable(
        "a zero-shot classifier", *TORCH_OPTIONS, "tokenizer", "task", "labels", "template", "output"
    )
    pipeline = options.source
    defaults: dict[str, Any] = (pipeline._preprocess_params | pipeline._postprocess_params) if is_pipeline else {}
    labels = options.resolve_labels() or defaults.get("candidate_labels")
    template = options.template or defaults.get("hypothesis_template", _DEFAULT_HYPOTHESIS)
    if not labels or template.count("{}") != 1:
        raise InputError(
            "Zero-shot requires labels=[...] and a `template` with one {} for the label, such as 'This is about {}.'. "
            f"Got labels={labels} and template={template!r}."
        )
    output = options.output or ("multi-label" if defaults.get("multi_label") or len(labels) == 1 else "single-label")
    if output == "regression":
        raise InputError("A zero-shot classifier's `output` must be 'single-label' or 'multi-label'.")

    module, tokenizer = get_module_and_tokenizer(options)
    pipeline_truncation = Truncation(_get_tokenizer_limit(tokenizer))
    nli_model = build_transformer_classifier(
        _move_checkpoint(module, options), tokenizer, truncation=pipeline_truncation if is_pipeline else None
    )
    if not isinstance(nli_model.encoding, SubwordEncoding):
        raise InputError(f"Zero-shot requires a fast tokenizer, got a {type(tokenizer).__name__}. {WRAP_ADVICE}")
    entailment_indices = [index for index, name in enumerate(nli_model.labels) if name.lower().startswith("entail")]
    if not entailment_indices:
        raise InputError(
            f"Zero-shot requires an NLI model, and none of the labels of {nli_model.name} is entailment: "
            f"{nli_model.labels}. If it is one, name its classes in config.id2label and config.label2id."
        )
    nli_encoding = nli_model.encoding

    def build_classifier(class_names: Sequence[str], output_type: str) -> Classifier:
        hypotheses = [template.replace("{}", name) for name in class_names]
        encoding = HypothesisEncoding(nli_encoding, hypotheses, entailment_indices[0], output_type)
        return Classifier(encoding, nli_model.backend, nli_model.name, class_names, output_type)

    if not is_pipeline:
        _verify_module(nli_model, options)
    cast("TorchBackend", nli_model.backend).output = "regression"  # The encoding reduces raw logits.
    model = build_classifier(labels, output)
    if is_pipeline:
        # Each label costs a forward pass, so the long probe has only one.
        single_label_model = build_classifier(labels[:1], "multi-label")
        for classifier, probes in ((model, TEXT_PROBES[:1]), (single_label_model, _build_long_probes(model))):
            reference = partial(_compute_zero_shot_reference, pipeline, template, classifier)
            _verify_pipeline(classifier, reference, pipeline_truncation, probes)
    return apply_torch_options(model, options)


def _compute_zero_shot_reference(pipeline: Pipeline, template: str, model: Classifier, text: Text) -> np.ndarray:
    result = pipeline(text, model.labels, hypothesis_template=template, multi_label=model.output == "multi-label")
    return np.array([result["scores"][result["labels"].index(label)] for label in model.labels])


def get_module_and_tokenizer(options: LoadOptions) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the module and tokenizer of a checkpoint, a pipeline or a module."""
    if options.tokenizer is not None and not hasattr(options.tokenizer, "model_input_names"):
        raise InputError(
            f"`tokenizer` must be a Hugging Face tokenizer, got a {type(options.tokenizer).__name__}. {WRAP_ADVICE}"
        )
    if source := options.model_source:
        module = source.load_language_model() if options.task == "prompt" else source.load_classifier()
        return module, options.tokenizer or source.load_tokenizer()
    if options.is_instance("transformers.pipelines", "Pipeline"):
        if options.tokenizer is not None:
            raise InputError("`tokenizer` does not apply to a pipeline, which has its own.")
        return options.source.model, options.source.tokenizer
    if not options.is_instance("torch.nn", "Module"):
        raise InputError(f"task={options.task!r} requires a torch module, got a {type(options.source).__name__}.")
    if options.tokenizer is None:
        raise InputError("A module requires its tokenizer: hexp.load(module, tokenizer=tokenizer).")
    return options.source, options.tokenizer


def build_transformer_classifier(
    module: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    labels: Sequence[str] | None = None,
    output: str | None = None,
    truncation: Truncation | None = None,
) -> Classifier:
    """Pair a module with the encoding for its tokenizer.

    Args:
        module: Maps token ids to a score for each class.
        tokenizer: A Hugging Face tokenizer. It is copied.
        labels: The class names. The default is the module's ``config.id2label``.
        output: The output type. The default follows ``config.problem_type``, or the module's last activation.
        truncation: Replaces the tokenizer's limit. The size of the module's position table still applies.

    Raises:
        InputError: The module has no classification head or no class names.
    """
    from hexp.models.backends.transformer import TransformerBackend, is_library_class

    config = getattr(module, "config", None)
    class_name = type(module).__name__
    if is_library_class(module) and not class_name.endswith("ForSequenceClassification"):
        raise InputError(
            f"{class_name} has no head that classifies whole texts. Use AutoModelForSequenceClassification or, for a "
            "language model, task='prompt'."
        )
    labels = labels or get_config_labels(config)
    if labels is None:
        raise InputError("Name the module's outputs: hexp.load(module, tokenizer=..., labels=[...]).")
    if len(labels) == 1 and output == "single-label":
        raise InputError(
            f"{class_name} has one output, whose softmax is always 1. For its sigmoid, pass output='multi-label'."
        )
    tokenizer = copy.deepcopy(tokenizer)
    if truncation is not None:
        tokenizer.model_max_length = truncation.max_length or _UNLIMITED_TOKENS
    backend = TransformerBackend(module, tokenizer, output or _infer_output(config, len(labels)))
    max_tokens = backend.max_tokens
    if truncation is not None and not _has_position_table(module):
        max_tokens = truncation.max_length
    encoding_class = SubwordEncoding if tokenizer.is_fast else RetokenizedEncoding
    strategy = truncation.strategy if truncation else _DEFAULT_TRUNCATION
    uncounted_id = tokenizer.pad_token_id if backend.first_position else None
    encoding = encoding_class(tokenizer, max_tokens, strategy, uncounted_id)
    model = Classifier(encoding, backend, getattr(config, "name_or_path", "") or class_name, labels, backend.output)
    backend.probe_rows = build_probe_rows(model, [TEXT_PROBES[0], PAIR_PROBE])
    if not is_library_class(module) and output != "regression":
        with wrap_probe_errors(model.name):
            activation = backend.detect_output_activation(encoding.build_rows(TEXT_PROBES[1]))
        model.output = backend.output = activation or model.output
    return model


def build_probe_rows(model: Classifier, texts: Sequence[Text]) -> list[TokenRow]:
    """Return the rows on which a back end checks its fast paths: `texts` under every mask mode, shortest first."""
    rows: list[Any] = []
    for text in texts:
        with suppress(InputError):  # The text may not fit the model's limit.
            document = split_text(text)
            encoded = model.encoding.encode(document)
            every_third_word = np.arange(len(document.words))[None] % 3 == 1
            rows += [row for mask in model.masks for row in encoded.build_masked_rows(every_third_word, mask, None)]
    return sorted(rows, key=lambda row: row.shape[1])


def apply_torch_options(model: Classifier, options: LoadOptions) -> Classifier:
    """Apply `device` and `precision`. The caller's own module is never moved: the model is copied instead."""
    from hexp.models.devices import select_device

    if options.model_source is not None:
        _move_checkpoint(model.module, options)
    elif options.device is not None and select_device(options.device) != cast("TorchBackend", model.backend).device:
        model = copy.deepcopy(model)
        model.module.to(select_device(options.device))
    if options.precision is not None:
        cast("TorchBackend", model.backend).set_precision(options.precision)
        if model.backend.precision != options.precision:
            raise InputError(
                f"precision={options.precision!r} cannot apply to {model.backend.precision} weights. Convert the "
                "module first, with module.float()."
            )
    return model


def _move_checkpoint(module: nn.Module, options: LoadOptions) -> nn.Module:
    """Move a module that was loaded from a checkpoint to its device."""
    from hexp.models.devices import select_device

    return module if options.model_source is None else module.to(select_device(options.device))


def _apply_classifier_options(model: Classifier, options: LoadOptions) -> Classifier:
    if options.windows is not None:
        if not isinstance(model.encoding, SubwordEncoding) or model.encoding.max_tokens is None:
            raise InputError("`windows` requires a fast tokenizer and a token limit: set tokenizer.model_max_length.")
        model.encoding = WindowEncoding(model.encoding, options.windows, model.output)
    return apply_torch_options(model, options)


def _infer_output(config: object, label_count: int) -> str:
    problem_type = getattr(config, "problem_type", None)
    if problem_type == "multi_label_classification":
        return "multi-label"
    return "regression" if problem_type == "regression" or label_count == 1 else "single-label"


def _apply_activation(logits: np.ndarray, output: str) -> np.ndarray:
    if output == "regression":
        return logits
    return softmax(logits) if output == "single-label" else expit(logits)


def _has_position_table(module: nn.Module) -> bool:
    """Return whether the module looks up absolute positions, and so fails past ``max_position_embeddings``.

    A forward pass cannot test this, because an index out of range makes a CUDA device unusable.
    """
    from torch import nn

    position_count = getattr(module.config, "max_position_embeddings", None) or 0
    vocabulary_size = module.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
    table_sizes = [len(buffer) for buffer in module.buffers() if buffer.is_floating_point() and buffer.dim() > 1]
    table_sizes += [
        submodule.num_embeddings
        for name, submodule in module.named_modules()
        # A table of relative positions, such as DeBERTa's rel_embeddings, fits any length.
        if isinstance(submodule, nn.Embedding) and "rel" not in name.rpartition(".")[2]
    ]
    return position_count > 0 and any(size >= position_count and size != vocabulary_size for size in table_sizes)


def _get_tokenizer_limit(tokenizer: PreTrainedTokenizerBase) -> int | None:
    return tokenizer.model_max_length if tokenizer.model_max_length < _UNLIMITED_TOKENS else None


def _get_pipeline_truncation(pipeline: Pipeline) -> Truncation:
    """Resolve the pipeline's tokenizer arguments by the tokenizer's own rules: `max_length` alone also truncates."""
    arguments = pipeline._preprocess_params | {"verbose": False}
    with wrap_probe_errors("The pipeline"):
        _, strategy, max_length, _ = pipeline.tokenizer._get_padding_truncation_strategies(**arguments)
    return Truncation(None) if strategy == "do_not_truncate" else Truncation(max_length, strategy.value)


def _to_pipeline_input(text: Text) -> str | dict[str, str]:
    return text if isinstance(text, str) else {"text": text.first, "text_pair": text.second}


def _build_long_probes(model: Classifier) -> list[str]:
    """Return a text past the model's limit or `_MAX_FORWARD_PROBE_TOKENS`, or no text if the model has no limit."""
    limit = model.encoding.settings.get("max_tokens") or cast("TransformerBackend", model.backend).max_tokens
    return [build_long_text(min(limit, _MAX_FORWARD_PROBE_TOKENS))] if isinstance(limit, int) else []


def _verify_module(model: Classifier, options: LoadOptions) -> None:
    """Compare `model` with the module's forward pass on the tokenizer's own output."""
    reference = partial(_compute_module_reference, model)
    verify_outputs(model, reference, [*TEXT_PROBES, PAIR_PROBE])
    if options.model_source is None:  # A checkpoint has one of transformers' own classes, which declare their limit.
        advice = (
            f"The text was truncated to {model.encoding.settings['max_tokens']} tokens. If the module reads fewer, "
            "set tokenizer.model_max_length."
        )
        verify_outputs(model, reference, _build_long_probes(model), advice)


def _compute_module_reference(model: Classifier, text: Text) -> np.ndarray:
    import torch

    parameters = inspect.signature(model.module.forward).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    max_length = model.encoding.settings["max_tokens"]
    inputs = model.tokenizer(
        *get_segments(text), truncation=max_length is not None, max_length=max_length, return_tensors="pt"
    ).to(cast("TorchBackend", model.backend).device)
    arguments = {name: value for name, value in inputs.items() if takes_any_keyword or name in parameters}
    has_unfilled_parameter = any(
        parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        for name, parameter in parameters.items()
        if name not in arguments
    )
    if has_unfilled_parameter or ("input_ids" not in parameters and not hasattr(model.module, "peft_config")):
        # Only the back end knows how to fill such a signature, so its result for a batch of one is the reference.
        return model.compute_outputs([text])[0]
    with torch.inference_mode():
        result = model.module(**arguments)
    if not isinstance(result, torch.Tensor):
        result = result["logits"] if isinstance(result, dict) else result[0]
    scores = result.cpu().double().numpy().reshape(-1)
    return (
        scores
        if cast("TransformerBackend", model.backend).final_activation
        else _apply_activation(scores, model.output)
    )


def _verify_pipeline(model: Classifier, reference: Reference, truncation: Truncation, probes: Sequence[Text]) -> None:
    """Compare outputs on `probes`. One that would overrun the pipeline's position table is shortened first."""
    probes = filter_encodable(model, probes)
    if not _truncates_like_pipeline(model, truncation):
        probes = [_shorten_to_fit(model, probe) for probe in probes]
    with suppress_transformers_logging():
        verify_outputs(model, reference, probes)


def _shorten_to_fit(model: Classifier, text: Text) -> Text:
    while model.encoding.is_truncated(text) and any(get_segments(text)):
        text = join_segments([segment[: len(segment) // 2] for segment in get_segments(text)])
    return text


def _truncates_like_pipeline(model: Classifier, truncation: Truncation) -> bool:
    return model.encoding.settings["max_tokens"] == truncation.max_length


def _verify_pipeline_truncation(model: Classifier, pipeline: Pipeline, truncation: Truncation) -> None:
    """Compare the token ids of texts past the limit, which needs no forward pass."""
    if truncation.max_length is None or not _truncates_like_pipeline(model, truncation):
        return
    long_text = build_long_text(min(truncation.max_length, _MAX_TOKENIZED_PROBE_TOKENS))
    for probe in filter_encodable(model, [long_text, *build_long_pairs(long_text)]):
        with wrap_probe_errors(model.name), suppress_transformers_logging():
            inputs = pipeline.preprocess(_to_pipeline_input(probe), **pipeline._preprocess_params)
            expected_ids = inputs["input_ids"][0].tolist()
        (row,) = model.encoding.build_rows(probe)
        if np.asarray(row)[TOKEN_IDS].tolist() != expected_ids:
            raise InputError(f"hexp does not reproduce how this pipeline truncates a long text. {WRAP_ADVICE}")

"""`hexp.load`: chooses the loader for the user's object."""

from __future__ import annotations  # `inspect.signature` would evaluate the names imported for type checking.

import copy
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from hexp.errors import InputError, check_choice, check_integer
from hexp.garbage_collection import pause_garbage_collection
from hexp.models.classifier import OUTPUTS, Classifier
from hexp.models.hub import ADAPTER_CONFIG_FILENAME
from hexp.models.loaders import callables, prompt, trained, transformers
from hexp.models.loaders.options import LoadOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load(
    source: object,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    labels: Iterable[object] | None = None,
    output: str | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    task: str | None = None,
    template: str | None = None,
    windows: str | None = None,
    retries: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    allow_pickle: bool = False,
    name: str | None = None,
) -> Classifier:
    """Wrap a classifier so that it can be explained. ``docs/models.md`` has an example of each kind.

    Args:
        source: A Hugging Face hub name, directory, pipeline or module; a SetFit or PEFT model or its directory; a
            ``CrossEncoder``; a directory from `hexp.train`; a fitted scikit-learn estimator; a function from a list
            of texts to their scores; or a `Classifier`, of which a copy gets the options.
        tokenizer: The Hugging Face tokenizer of a module.
        labels: The class names in column order, where the model has none.
        output: ``single-label``, ``multi-label`` or ``regression`` (any raw score), where the model does not say.
        device: The default is CUDA or MPS where present. A module or pipeline stays on its device, and is copied if
            another one is named.
        batch_size: The maximum number of rows in a batch.
        precision: ``bfloat16`` or ``float16`` trade exactness for speed on hardware that has them. The default is
            the type of a module's weights, and ``float32`` for a checkpoint.
        task: ``zero-shot`` for an NLI model, or ``prompt`` for a language model. Both require `labels`.
        template: For zero-shot, the hypothesis with ``{}`` for a label. For a prompt, ``{}`` is the text.
        windows: ``mean`` or ``max``, to read a text past the model's limit in overlapping windows.
        retries: How many more times a function is called when it raises, with exponential backoff.
        cache: A directory that stores a function's outputs.
        revision: The branch, tag or commit of a model on the hub.
        allow_pickle: Whether to read pickled files from the hub, which can run code. SetFit requires it.
        name: The model's name in tables and views. It also identifies the owner of `cache`.

    Returns:
        A classifier whose ``predict`` equals the outputs of `source`.

    Raises:
        InputError: `source` cannot be loaded exactly, or an option does not apply to it.
    """
    if batch_size is not None:
        check_integer("batch_size", batch_size)
    if task is not None:
        check_choice("task", task, ("zero-shot", "prompt"))
    if output is not None:
        check_choice("output", output, OUTPUTS)
    check_choice("allow_pickle", allow_pickle, (False, True))
    options = LoadOptions(
        source=source,
        tokenizer=tokenizer,
        labels=labels,
        output=output,
        device=device,
        batch_size=batch_size,
        precision=precision,
        task=task,
        template=template,
        windows=windows,
        retries=retries,
        cache=cache,
        revision=revision,
        allow_pickle=allow_pickle,
        name=name,
    )
    with pause_garbage_collection():  # Importing torch and transformers creates many long-lived objects.
        model = _select_loader(options)(options)
    if batch_size is not None:
        model.batch_size = batch_size
    if name is not None:
        model.name = str(name)
    if options.model_source is not None:
        model.revision = options.model_source.revision
    model.backend.refresh()
    return model


def _select_loader(options: LoadOptions) -> Callable[[LoadOptions], Classifier]:
    if isinstance(options.source, Classifier):
        return _copy_classifier
    if options.has_file(trained.METADATA_FILENAME):
        return trained.load_trained
    if options.task == "prompt":
        return prompt.load_prompted_model
    if options.task == "zero-shot" or options.is_instance("transformers.pipelines", "ZeroShotClassificationPipeline"):
        return transformers.load_zero_shot
    if options.is_instance("transformers.pipelines", "Pipeline"):
        return transformers.load_pipeline
    if options.is_instance("sentence_transformers", "CrossEncoder"):
        return transformers.load_cross_encoder
    if callables.is_setfit(options):
        return callables.load_setfit
    if options.has_file(ADAPTER_CONFIG_FILENAME):
        return transformers.load_adapter
    if options.tokenizer is None and callables.is_estimator(options.source):
        return callables.load_estimator
    if options.model_source is not None or options.is_instance("torch.nn", "Module"):
        return transformers.load_module
    if callable(options.source):
        return callables.load_function
    raise InputError(
        f"Cannot load a {type(options.source).__name__}. Pass a hub name, a directory, a pipeline, a module with "
        "`tokenizer`, an estimator, or a function from texts to probabilities."
    )


def _copy_classifier(options: LoadOptions) -> Classifier:
    """Apply the options to a copy of a loaded model. The copy shares the module, unless `device` is another one."""
    has_module = hasattr(options.source, "module")
    applicable = ("device", "precision") if has_module else ()
    options.check_applicable("a model that is already loaded. Pass it with the original source", *applicable)
    if (options.device, options.precision, options.batch_size, options.name) == (None, None, None, None):
        return options.source
    model = copy.copy(options.source)
    model.backend = copy.copy(model.backend)
    return transformers.apply_torch_options(model, options) if has_module else model

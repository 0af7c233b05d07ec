"""Loaders for models that are called with strings: functions, scikit-learn estimators and SetFit."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy.special import expit

from hexp.errors import InputError, check_integer, import_optional_dependency
from hexp.models.backends.function import FunctionBackend, ScoreFunction, parse_named_scores
from hexp.models.backends.service import ServiceBackend
from hexp.models.classifier import Classifier
from hexp.models.encodings.strings import StringEncoding, find_visible_prefix
from hexp.models.hub import suppress_transformers_logging
from hexp.models.loaders.options import HUB_OPTIONS, LoadOptions
from hexp.models.loaders.verification import PAIR_PROBE, TEXT_PROBES, WRAP_ADVICE, wrap_probe_errors
from hexp.text import Text

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

type Estimator = Any
"""Any object with scikit-learn's methods. It need not derive from ``BaseEstimator``."""

_FUNCTION_OPTIONS = ("labels", "output", "retries", "cache")
_SCORE_METHODS = ("predict_proba", "decision_function")
_SETFIT_HEAD_FILENAME = "model_head.pkl"
_ESTIMATOR_ADVICE = (
    f"It must be fitted, and take a list of strings, as a Pipeline with a vectorizer does. {WRAP_ADVICE}"
)


def load_function(options: LoadOptions) -> Classifier:
    """Wrap a function from a list of texts to their scores. It is called here only if `labels` is not given."""
    options.check_applicable("a function", *_FUNCTION_OPTIONS)
    labels = options.resolve_labels()
    advice = "Name its columns: hexp.load(function, labels=['no', 'yes'])."
    if labels is None and not _is_service(options):
        with wrap_probe_errors(_get_function_name(options.source), advice):
            named_scores = parse_named_scores(options.source([TEXT_PROBES[1]]))
        labels = sorted(named_scores[0]) if named_scores else None
    if not labels:
        raise InputError(f"The function's class names are unknown. {advice}")
    return _build_function_classifier(options, options.source, labels, options.output)


def _is_service(options: LoadOptions) -> bool:
    return options.retries is not None or options.cache is not None


def _get_function_name(function: ScoreFunction) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    instance = getattr(function, "__self__", None)
    return name if instance is None else f"{type(instance).__name__}.{name}"


def _build_function_classifier(
    options: LoadOptions, function: ScoreFunction, labels: list[str], output: str | None
) -> Classifier:
    name = _get_function_name(function)
    output = output or "single-label"
    if not _is_service(options):
        return Classifier(StringEncoding(), FunctionBackend(function, name, labels, output), name, labels, output)
    retries = 0 if options.retries is None else options.retries
    check_integer("retries", retries, minimum=0)
    directory = None if options.cache is None else Path(options.cache).expanduser().resolve()
    service = ServiceBackend(function, name, labels, output, retries=retries, cache_directory=directory)
    model = Classifier(StringEncoding(), service, name, labels, output)
    service.claim_cache(options.name)
    return model


def is_estimator(source: object) -> bool:
    """Return whether `source` has scikit-learn's methods, or is a bound method of such an estimator."""
    if _is_estimator_method(source) or any(hasattr(source, name) for name in _SCORE_METHODS):
        return True
    return hasattr(source, "fit") and hasattr(source, "predict")


def _is_estimator_method(source: object) -> bool:
    instance = getattr(source, "__self__", None)
    return hasattr(instance, "classes_") or hasattr(instance, "__sklearn_tags__")


def load_estimator(options: LoadOptions) -> Classifier:
    """Wrap a fitted estimator, or one of its methods. Its own ``predict`` decides the predicted class."""
    options.check_applicable("an estimator", *_FUNCTION_OPTIONS)
    if _is_estimator_method(options.source):
        estimator = options.source.__self__
        method = options.source
    else:
        estimator = options.source
        method = next(getattr(estimator, name) for name in (*_SCORE_METHODS, "predict") if hasattr(estimator, name))
    method_name = getattr(method, "__name__", "")
    _check_estimator_scores(estimator, method_name)

    classes = getattr(estimator, "classes_", None)
    is_multi_label = _is_multi_label(estimator)
    model_labels = range(len(classes)) if is_multi_label and isinstance(classes, list) else classes
    output = "multi-label" if is_multi_label else None
    has_multi_label_margins = is_multi_label and method_name == "decision_function"
    if has_multi_label_margins:
        if options.output not in (None, "multi-label"):
            raise InputError(f"This {type(estimator).__name__} is multi-label, got output={options.output!r}.")
        method = _wrap_with_sigmoid(method)
    elif method_name == "decision_function":
        output = "regression"
    elif method_name == "predict" and hasattr(estimator, "__sklearn_tags__"):
        model_labels = ["value"]
        output = "regression"
    labels = options.resolve_labels(model_labels)
    if labels is None:
        raise InputError(f"This {type(estimator).__name__} has no `classes_`. Fit it first, or pass `labels`.")
    model = _build_function_classifier(options, method, labels, options.output or output)
    if method_name == "predict_proba" or has_multi_label_margins:  # A tree's is often exactly 0 or 1.
        cast("FunctionBackend", model.backend).returns_scores = True

    may_call_predict = hasattr(estimator, "__sklearn_tags__") or model.service is None
    if classes is not None and len(classes) == len(labels) and hasattr(estimator, "predict") and may_call_predict:
        model.decision_rule = _EstimatorDecisionRule(estimator.predict, estimator)
        if model.service is not None:
            model.decision_rule = partial(model.service.compute_decisions, model.decision_rule)
    if model.service is None:
        _probe_estimator(model)
    return model


def _get_final_estimator(estimator: Estimator) -> Estimator:
    """Unwrap searches and pipelines."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    return _get_final_estimator(estimator.steps[-1][1]) if hasattr(estimator, "steps") else estimator


def _check_estimator_scores(estimator: Estimator, method_name: str) -> None:
    """Reject a method whose columns are not one score for each class."""
    final_estimator = _get_final_estimator(estimator)
    name = type(final_estimator).__name__
    if method_name == "predict":
        has_tags = hasattr(estimator, "__sklearn_tags__")
        estimator_type = estimator.__sklearn_tags__().estimator_type if has_tags else None
        if hasattr(estimator, "classes_") or estimator_type not in (None, "regressor"):
            raise InputError(
                f"{name}.predict returns hard labels, which rarely change when a word is removed, so they cannot be "
                "explained. Pass predict_proba, not predict, or a function that returns a score for each class."
            )
    is_one_versus_one = getattr(final_estimator, "decision_function_shape", None) == "ovo"
    if method_name == "decision_function" and is_one_versus_one and len(getattr(estimator, "classes_", ())) > 2:
        raise InputError(f"This {name} scores pairs of classes. Set decision_function_shape='ovr'.")


def _wrap_with_sigmoid(compute_margins: ScoreFunction) -> ScoreFunction:
    """Return a function whose log-odds are the margins, and whose outputs exceed 0.5 where a margin is positive."""

    def compute_scores(texts: list[Text]) -> np.ndarray:
        return expit(compute_margins(texts))

    compute_scores.__name__ = compute_margins.__name__
    vars(compute_scores)["__self__"] = getattr(compute_margins, "__self__", None)  # A cache identifies the estimator.
    return compute_scores


def _has_classes_per_output(estimator: Estimator) -> bool:
    classes = getattr(estimator, "classes_", None)
    return isinstance(classes, list) and all(np.ndim(output_classes) == 1 for output_classes in classes)


def _is_multi_label(estimator: Estimator) -> bool:
    if _has_classes_per_output(estimator):
        if any(len(output_classes) != 2 for output_classes in estimator.classes_):
            raise InputError("Each output of this estimator must have two classes. Load one output's estimator alone.")
        return True
    final_estimator = _get_final_estimator(estimator)
    binarizer = getattr(final_estimator, "_label_binarizer", None)  # MLPClassifier and RidgeClassifier.
    if getattr(binarizer, "y_type_", "").startswith("multilabel"):
        return True
    return bool(getattr(final_estimator, "multilabel_", False) or getattr(final_estimator, "multitarget", False))


class _EstimatorDecisionRule:
    """Converts the results of `predict` into booleans of shape (texts, classes), by the classes of `estimator`."""

    def __init__(self, predict: Callable[[list[Text]], Any], estimator: Estimator) -> None:
        self.predict = predict
        self.estimator = estimator
        self.classes = np.array(estimator.classes_)

    def __call__(self, texts: Sequence[Text]) -> np.ndarray:
        name = type(self.estimator).__name__
        if not np.array_equal(self.estimator.classes_, self.classes):
            raise InputError(f"This {name} was refitted with other classes. Pass it to hexp.load again.")
        result = self.predict(list(texts))
        predictions = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
        if _has_classes_per_output(self.estimator):
            return predictions == self.classes[:, 1]
        if _is_multi_label(self.estimator):
            return predictions > 0
        decisions = predictions.reshape(-1, 1) == self.classes
        if len(decisions) != len(texts) or not decisions.any(axis=1).all():
            raise InputError(
                f"{name}.predict must return one of {self.classes.tolist()} for each text, got {result!r:.60}. "
                f"{WRAP_ADVICE}"
            )
        return decisions


def _probe_estimator(model: Classifier) -> None:
    """Raise `InputError` if the model fails both on single texts and on pairs."""

    def run_probes(probes: Sequence[Text]) -> None:
        with wrap_probe_errors(model.name, _ESTIMATOR_ADVICE):
            model.predict_classes(probes, model.compute_outputs(probes))

    try:
        run_probes(TEXT_PROBES)
    except InputError as single_text_error:
        try:
            run_probes([PAIR_PROBE])
        except InputError:
            raise single_text_error from single_text_error.__cause__


def is_setfit(options: LoadOptions) -> bool:
    """Return whether the source is a SetFit model or its checkpoint."""
    return options.is_instance("setfit", "SetFitModel") or options.has_file(_SETFIT_HEAD_FILENAME)


def load_setfit(options: LoadOptions) -> Classifier:
    """Wrap a SetFit model, or load its checkpoint. The head is a pickle, so a hub name requires `allow_pickle`."""
    if source := options.model_source:
        options.check_applicable("a SetFit model", "labels", "output", "device", *HUB_OPTIONS)
        source.check_pickle_allowed("its SetFit head")
        setfit = import_optional_dependency("setfit", "setfit")
        # SetFit ignores `revision` for the body, and replaces a head that fails to download with a random one.
        directory = source.download()
        with source.wrap_errors(), suppress_transformers_logging():
            setfit_model = setfit.SetFitModel.from_pretrained(directory.name, device=options.device)
        if (encoder := setfit_model.model_body.transformers_model) is not None and directory.find_file("config.json"):
            directory.check_encoder_weights(type(encoder).__name__)
    else:
        options.check_applicable("a SetFit model", "labels", "output")
        setfit_model = options.source

    name = source.name if source else "SetFit"
    with wrap_probe_errors(name, "Train it first."):
        column_count = setfit_model.predict_proba(list(TEXT_PROBES), as_numpy=True).shape[1]
    head = setfit_model.model_head
    is_multi_label = _is_multi_label(head)
    classes = range(column_count) if is_multi_label else getattr(head, "classes_", range(column_count))
    if setfit_model.labels and not any(isinstance(name, str) for name in classes):
        # SetFit's `labels` name the integers on which the head was fitted.
        classes = [setfit_model.labels[int(index)] for index in classes]
    labels = options.resolve_labels(classes) or []
    output = options.output or ("multi-label" if is_multi_label else None)
    model = _build_function_classifier(options, setfit_model.predict_proba, labels, output)
    model.name = name
    model.encoding = StringEncoding(partial(_truncate_for_encoder, setfit_model.model_body))
    if hasattr(head, "classes_"):
        predict = partial(setfit_model.predict, use_labels=False, as_numpy=True)
        model.decision_rule = _EstimatorDecisionRule(predict, head)
    _probe_estimator(model)
    return model


def _truncate_for_encoder(encoder: SentenceTransformer, text: Text) -> Text:
    """Return the shortest prefix of whole words from which the encoder reads the same tokens as from `text`."""
    if not isinstance(text, str):
        raise InputError("A SetFit model reads single texts, not pairs.")
    prompt = encoder.prompts.get(encoder.default_prompt_name or "")

    def tokenize(prefix: Text) -> list[int]:
        return encoder.preprocess([prefix], prompt=prompt)["input_ids"].flatten().tolist()

    return text if len(tokenize(text)) < (encoder.max_seq_length or np.inf) else find_visible_prefix(text, tokenize)

"""A researcher's own method, model or texts, in place of the papers'."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import Any

from hexp.errors import InputError, warn_user
from hexp.experiments.datasets import Dataset, DataSplit
from hexp.experiments.specs import MethodSpec, ModelSpec, SampleSpec, SettingSpec
from hexp.methods import registry
from hexp.methods.explainer import Explainer
from hexp.models.classifier import Classifier, check_model
from hexp.runs.gold import normalize_gold_label, resolve_gold_labels
from hexp.storage import compute_hash
from hexp.text import Text, get_segments, join_segments, to_list, validate_text

_TEST_FRACTION = 0.2
_DATASET_SPECIFIC_OPTIONS = ("max_words", "keep", "vocabulary")
_WHITE_BOX_METHODS = ("acd", "integrated-gradients")


def apply_overrides(
    settings: Sequence[SettingSpec], *, extra: Mapping[str, Any] | None, model: Classifier | None, data: Any
) -> list[SettingSpec]:
    """Return `settings` with the arguments `extra`, `model` and `data` of `reproduce` applied.

    Raises:
        InputError: If an argument is invalid, or does not apply to one of the experiments.
    """
    if model is not None:
        check_model(model)
    dataset = None if data is None else _create_dataset(data, model)
    overridden = []
    for setting in settings:
        compares_trainings = "sffa" in setting.model.options
        if compares_trainings and model is not None:
            raise InputError(f"{setting.experiment} trains its own networks. Pass `data` without `model`.")
        if dataset is not None:
            if not compares_trainings and model is None:
                raise InputError(f"{setting.experiment} needs the model for your texts. Pass `model` with `data`.")
            setting = _replace_dataset(setting, dataset, split="test" if compares_trainings else "all")
        if extra and setting.model.options.get("sffa", True):  # No table compares methods on a control model.
            extra_methods = [_specify_extra_method(setting, key, method) for key, method in extra.items()]
            setting = replace(setting, methods=[*setting.methods, *extra_methods])
        overridden.append(setting if model is None else _replace_model(setting, model))
    return overridden


def _replace_dataset(setting: SettingSpec, dataset: Dataset, split: str) -> SettingSpec:
    options = {name: value for name, value in setting.model.options.items() if name not in _DATASET_SPECIFIC_OPTIONS}
    model = replace(setting.model, training_data=dataset, options=options)
    word_range = None if setting.max_words is None else (2, setting.max_words)
    return replace(setting, model=model, sample=SampleSpec(dataset, (split,), word_range=word_range), unit="word")


def _specify_extra_method(setting: SettingSpec, key: str, method: Any) -> MethodSpec:
    """Return a row with the same metrics as the setting's first."""
    if any(spec.key == key for spec in setting.methods):
        raise InputError(f"{setting.experiment} already has a method {key!r}. Use another name in `extra`.")
    options = dict(method) if isinstance(method, Mapping) else {"method": method}
    resolved = registry.MethodSpec.resolve(options.pop("method", key))
    return MethodSpec(key, key, resolved, setting.methods[0].metrics, options)


def _replace_model(setting: SettingSpec, model: Classifier) -> SettingSpec:
    """Use `model`, without the methods, masks and metrics that it does not support."""
    (example,) = setting.sample.get_examples(1)
    methods = [
        replace(
            spec,
            options={name: value for name, value in spec.options.items() if name != "mask" or value in model.masks},
            metrics=[metric for metric in spec.parsed_metrics if metric.mask in model.masks],
            search_in_bfloat16=False,
        )
        for spec in setting.methods
        if spec.required_mask in model.masks and _is_supported(spec, model, example.text)
    ]
    return replace(setting, model=ModelSpec(model.name, model.name, model.name, classifier=model), methods=methods)


def _is_supported(spec: MethodSpec, model: Classifier, text: Text) -> bool:
    """Try a method that needs the model's layers on the first word of `text`, and warn if it is rejected."""
    if spec.method not in _WHITE_BOX_METHODS:
        return True
    explainer = Explainer.create(model, spec.method)
    first_words = join_segments([segment.split()[0] for segment in get_segments(text)])
    try:
        explainer.explain(model, explainer.split(first_words))
    except InputError as error:
        warn_user(f"Omitted: {error}")
        return False
    return True


def _create_dataset(data: Any, model: Classifier | None) -> Dataset:
    """Wrap the user's texts as the splits ``all``, ``train`` and ``test``."""
    texts, labels = (data.texts, data.labels) if hasattr(data, "texts") else data
    if labels is None:
        raise InputError("`data` needs labels. Name their column: hexp.read_texts(path, label=...).")
    texts = to_list(texts, "texts")
    labels = to_list(labels, "labels")
    if len(texts) != len(labels):
        raise InputError(f"`data` has {len(texts)} texts and {len(labels)} labels.")
    labels = list(map(normalize_gold_label, labels)) if model is None else resolve_gold_labels(model, labels)
    for row, (text, label) in enumerate(zip(texts, labels)):
        if text is None or not label:
            raise InputError(f"`data` row {row} is invalid: text={text!r:.60}, label={label!r}. Both are required.")
    texts = [validate_text(text) for text in texts]
    key = f"own-{compute_hash([texts, labels])[:6]}"
    shuffled = DataSplit(key, "all", texts, list(map(str, labels))).shuffle()
    indices = range(len(shuffled))
    test_count = int(_TEST_FRACTION * len(shuffled))
    indices_by_split = {"all": indices, "test": indices[:test_count], "train": indices[test_count:]}
    return Dataset(key, loader=lambda split: replace(shuffled.take(indices_by_split[split]), split=split))

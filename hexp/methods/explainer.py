"""`hexp.explain`, and the `Explainer` that runs a method with validated settings on any number of texts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np

from hexp.errors import InputError, check_choice, check_integer, warn_user
from hexp.explanation import Explanation
from hexp.methods.registry import DEFAULT_METHOD, MethodArgument, MethodSpec
from hexp.models.classifier import Classifier, UnseenWords, check_model
from hexp.progress import show_progress
from hexp.scoring import OutputCache, RowRunner, Scorer
from hexp.storage import compute_hash
from hexp.text import SEGMENT_NAMES, UNITS, Document, Unit, split_text

MAX_CALLS = 100_000
UNMASKED_METHODS = ("sffa", "acd", "integrated-gradients")
"""These read the network's activations for the whole input, so they cannot hold a text fixed."""

type Gold = str | tuple[str, ...]
"""A text's true class or, for a multi-label model, all of its true labels."""
type Words = Sequence[str] | tuple[Sequence[str], Sequence[str]]


def warn_if_truncated(explanation: Explanation, model: Classifier) -> None:
    """Issue `UnseenWords` if `model` did not read all of the explained text, even if only of its last sentence."""
    if explanation.truncated or (explanation.unit != "word" and model.encoding.is_truncated(explanation.text)):
        warn_user(
            f"{explanation.model} does not read all of the text. The truncated words are marked unseen, and their "
            "scores are NaN. A transformer reads the whole text if it is loaded with windows='mean'.",
            UnseenWords,
        )


def create_text_rng(seed: int, document: Document) -> np.random.Generator:
    """Return a generator that depends only on `seed` and the text, not on the text's row or on the worker."""
    return np.random.default_rng([seed, int(compute_hash(document.text), 16)])


def resolve_gold(model: Classifier, gold: str | int | Iterable[str | int]) -> Gold:
    """Convert a gold label to the model's class name, and a list of labels to a tuple of names in column order.

    Raises:
        InputError: The model has no such class, or `gold` is a list and the model is not multi-label.
    """
    if isinstance(gold, str) or not isinstance(gold, Iterable):
        return model.labels[model.get_label_index(gold)]
    if model.output != "multi-label":
        raise InputError(f"`gold` is the list {gold!r:.60}, but {model.name} is {model.output}. Pass one label.")
    labels = list(gold)
    indices = sorted({model.get_label_index(label) for label in labels})
    if len(indices) < len(labels):
        raise InputError(f"`gold` repeats a label: {labels!r:.60}. Pass the true labels, not a row of 0 and 1.")
    return tuple(model.labels[index] for index in indices)


@dataclass(frozen=True)
class Explainer:
    """A method with validated settings. `create` makes one.

    Attributes:
        method: The method.
        shared_options: `target`, `mask`, `replacement`, `unit` and `seed`, as an explanation records them.
        method_options: Every option of the method, including the defaults.
        max_calls: The limit on the model calls for one text.
        unit: How a text is split.
        targets_gold: Whether each text's gold label is its target.
    """

    method: MethodSpec
    shared_options: dict[str, Any]
    method_options: dict[str, Any]
    max_calls: int
    unit: Unit
    targets_gold: bool

    @classmethod
    def create(
        cls,
        model: Classifier,
        method: MethodArgument,
        *,
        target: str | int | None = None,
        mask: str | None = None,
        replacement: str | None = None,
        fixed: str | None = None,
        unit: Unit = "word",
        seed: int = 0,
        max_calls: int = MAX_CALLS,
        **method_options: Any,
    ) -> Self:
        """Validate the arguments, which are those of `explain`, without calling the model.

        Raises:
            InputError: An argument is invalid, or does not suit `model`.
        """
        check_model(model)
        spec = MethodSpec.resolve(method)
        if not callable(unit):
            check_choice("unit", unit, UNITS)
        check_integer("seed", seed, minimum=0)
        check_integer("max_calls", max_calls)
        if mask is None and replacement is None:
            mask = spec.default_mask
        targets_gold = target == "gold" and "gold" not in map(str.casefold, model.labels)
        shared_options = {
            "target": target if target is None or targets_gold else model.labels[model.get_label_index(target)],
            "mask": model.choose_mask(mask, replacement),
            "replacement": replacement,
            "unit": "custom" if callable(unit) else unit,
            "seed": int(seed),
        }
        if fixed is not None:  # Stored settings have the key only where it is used.
            check_choice("fixed", fixed, SEGMENT_NAMES)
            if spec.name in UNMASKED_METHODS:
                raise InputError(f"fixed={fixed!r} needs a method that masks words, and {spec.name} does not.")
            shared_options["fixed"] = fixed
        return cls(
            method=spec,
            shared_options=shared_options,
            method_options=spec.validate_options(method_options, [*shared_options | {"fixed": fixed}, "max_calls"]),
            max_calls=max_calls,
            unit=unit,
            targets_gold=targets_gold,
        )

    @property
    def name(self) -> str:
        """The method's name."""
        return self.method.name

    @property
    def settings(self) -> dict[str, Any]:
        """Every option that affects the result."""
        return self.shared_options | self.method_options

    @property
    def needs_gold(self) -> bool:
        """Whether an explanation can depend on the text's gold label."""
        return self.targets_gold or self.method_options.get("versus") == "gold"

    def split(self, text: object, words: Words | None = None) -> Document:
        """Split `text` into this explainer's units, as `split_text` does."""
        return split_text(text, self.unit, words)

    def estimate_calls(self, word_count: int) -> int:
        """Return the approximate number of model calls for a text of `word_count` words."""
        return self.method.estimate_calls(word_count, self.method_options)

    def explain(
        self,
        model: Classifier,
        document: Document,
        cache: OutputCache | None = None,
        run: RowRunner | None = None,
        gold: Gold | None = None,
    ) -> Explanation:
        """Explain one text.

        Args:
            model: The classifier.
            document: The text, from `split`.
            cache: See `Scorer`.
            run: See `Scorer`.
            gold: The text's gold label, as `resolve_gold` returns it.

        Raises:
            InputError: The text exceeds a limit, the method does not suit `model`, or the target is a missing `gold`.
        """
        gold_labels = gold if isinstance(gold, tuple) else None
        if isinstance(gold, tuple):
            gold = gold[0] if len(gold) == 1 else None
        if self.targets_gold and gold is None:
            raise InputError(
                f"target='gold' needs exactly one gold label, and the text has {len(gold_labels or ())}. "
                "Pass gold=, or name the `target`."
            )
        scorer = Scorer(
            model,
            document,
            target=gold if self.targets_gold else self.shared_options["target"],
            mask=self.shared_options["mask"],
            replacement=self.shared_options["replacement"],
            cache=cache,
            run=run,
            max_calls=self.max_calls,
            fixed=self.shared_options.get("fixed"),
            gold=gold,
        )
        expected_calls = None if self.method.estimate is None else self.estimate_calls(scorer.word_count)
        self._check_limits(scorer.word_count, expected_calls)
        rng = create_text_rng(self.shared_options["seed"], document)
        with show_progress(self.name, expected_calls, "call") as scorer.advance:
            attribution = self.method.function(scorer, rng, **self.method_options)
        predicted_labels = None
        if model.output == "multi-label":
            predicted_labels = tuple(compress(model.labels, scorer.predicted_classes))
        explanation = Explanation(
            **vars(document),
            **attribution.to_explanation_fields(scorer),
            predicted=model.labels[scorer.predicted],
            predicted_probability=float(scorer.original_outputs[scorer.predicted]),
            predicted_labels=predicted_labels,
            target=model.labels[scorer.target],
            probability=scorer.probability,
            gold=gold,
            gold_labels=gold_labels,
            method=self.name,
            method_version=self.method.version,
            settings=self.settings,
            calls=scorer.calls + attribution.passes,
            model=model.name,
            model_hash=model.compute_hash(),
            revision=model.revision,
            output=model.output,
            class_count=len(model.labels),
        )
        warn_if_truncated(explanation, model)
        return explanation

    def _check_limits(self, word_count: int, expected_calls: int | None) -> None:
        if expected_calls is not None and expected_calls > self.max_calls:
            # An estimate can be exponential in an option, and have thousands of digits.
            amount = f"about {expected_calls:,}" if expected_calls < 10**12 else "over a trillion"
            raise InputError(
                f"{self.name} would take {amount} model calls for {word_count:,} words, and the limit is "
                f"{self.max_calls:,}. Use he-fast with a `budget`, or unit='sentence', or raise `max_calls`."
            )
        if word_count > self.method.max_words:
            raise InputError(
                f"The text has {word_count:,} words, and {self.name}'s limit is {self.method.max_words:,} words. "
                "Use unit='sentence', or he-fast with a `budget`."
            )


def explain(
    model: Classifier,
    text: str | tuple[str, str] | None = None,
    method: MethodArgument = DEFAULT_METHOD,
    *,
    words: Words | None = None,
    gold: str | int | Iterable[str | int] | None = None,
    target: str | int | None = None,
    mask: str | None = None,
    replacement: str | None = None,
    fixed: str | None = None,
    unit: Unit = "word",
    seed: int = 0,
    max_calls: int = MAX_CALLS,
    **method_options: Any,
) -> Explanation:
    """Explain one prediction.

    Args:
        model: A classifier from `hexp.load` or `hexp.train`.
        text: A string, or a pair as `hexp.Pair` or a tuple. It is optional if `words` is given.
        method: One of the names below, or your own attribution function (see ``docs/methods.md``).
        words: The text's words, if they are already split. For a pair, a tuple of two lists.
        gold: The text's true class, by name or index. For a multi-label model, it can be a list.
        target: The class to explain, by name or index, or ``"gold"``. The default is the predicted class.
        mask: How a word is removed. ``pad`` substitutes a pad token, ``del`` deletes the word, ``zero`` substitutes
            a zero embedding, and ``pad-hidden`` hides it from attention. The default is ``del`` for ``he-fast``.
            For other methods it is ``pad`` if the model has a pad token, and otherwise ``del``.
        replacement: A string to substitute for a removed word, in place of the pad token.
        fixed: ``"first"`` or ``"second"``: the text of a pair that is never masked, such as a query or a premise.
        unit: What gets a score: ``word``, ``sentence``, ``glued`` (words with their trailing punctuation), or a
            function from a string to (start, end) character offsets.
        seed: The random seed, which is combined with a hash of the text.
        max_calls: The limit on model calls. A text that needs more is rejected.
        **method_options: The options of `method`. Here they are with their defaults:

            - ``he-fast``: ``budget=None``, the maximum number of calls, by default 6 per word plus 10 and at
              most 300. ``versus=None``, a class, ``"gold"`` or ``"runner-up"`` to contrast the target with.
            - ``he-loo``: ``merge="proposed"``, which merges any two groups, or ``"adjacent"`` or ``"random"``.
              ``layers=None``, the maximum number of levels.
            - ``he-lime``: ``samples=2000`` per layer. ``layers=10``. ``merge="proposed"``. ``resample=False``,
              whether each layer draws new samples.
            - ``sffa``: ``tree=True``, whether to build the hierarchy. ``centre=True``, whether to center the class
              vectors. ``force=False``, whether to accept a model that was trained without the SFFA loss.
            - ``lime``: ``samples=2000``. ``runs=1``, the number of independent fits.
            - ``l-shapley``, ``c-shapley``: ``radius=2``, the neighbors on each side. ``wrap=True``, whether the text
              is circular. ``keep_outside=True``, whether words beyond the radius stay. ``log=True``, whether to
              attribute the log-probability.
            - ``hedge``: ``window=2``, the context spans on each side. ``tree=True``.
            - ``acd``: ``percentile=99.5``, the priority above which a word is selected in each round.
            - ``integrated-gradients``: ``steps=50``, the points on the integration path.
            - ``shap``: ``budget=500``, the maximum number of calls.
            - ``loo``, ``random``: none.

    Returns:
        The explanation. If the model truncates the text, `UnseenWords` is issued as well.

    Raises:
        InputError: An argument is invalid, the method does not suit the model, or the text exceeds a limit.

    >>> import hexp
    >>> def sentiment(texts):
    ...     return [[0.9, 0.1] if "not" in text and "good" in text else [0.4, 0.6] for text in texts]
    >>> model = hexp.load(sentiment, labels=["negative", "positive"])
    >>> explanation = hexp.explain(model, "not what I call good")
    >>> explanation.predicted, explanation.phrase(explanation.groups[0].positions)
    ('negative', 'not … good')
    """
    explainer = Explainer.create(
        model,
        method,
        target=target,
        mask=mask,
        replacement=replacement,
        fixed=fixed,
        unit=unit,
        seed=seed,
        max_calls=max_calls,
        **method_options,
    )
    resolved_gold = None if gold is None else resolve_gold(model, gold)
    return explainer.explain(model, explainer.split(text, words), gold=resolved_gold)

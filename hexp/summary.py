"""An explanation in plain sentences, and the number formats that every view shares."""

import math
from itertools import batched, chain
from typing import TYPE_CHECKING

from hexp.reasons import ZERO_TOLERANCE, Counterfactual, Positions, Reason
from hexp.text import escape_control_characters, get_segments

if TYPE_CHECKING:
    from hexp.explanation import Explanation

MIN_FIDELITY = 0.4
"""Below this R squared, the effects are unreliable and the summary names no cause."""
MIN_Z_SCORE = 1.5
"""The summary omits an effect of fewer standard errors."""
TOP_REASON_COUNT = 5
MAX_REASONS_PER_SIGN = 4
MAX_QUOTE_LENGTH = 80
MAX_UNMASKED_LENGTH = 20
MIN_QUOTED_UNIT_LENGTH = 12
MAX_DECIMALS = 6
SMALL_SET_WORD_COUNT = 5
SMALL_SET_FRACTION = 0.1
"""A counterfactual's words are quoted if they are within `SMALL_SET_WORD_COUNT` or this fraction of the text."""
MIN_ENOUGH_WORDS = 3
"""Fewer sufficient words are not quoted: a model can be confident about almost any word or two alone."""
MIN_REDUNDANT_FRACTION = 0.7
"""Words can replace each other if their synergy is this fraction of their effect. For exact duplicates it is 1."""
DIFFUSE_TOP_FRACTION = 0.4
DIFFUSE_LARGEST_FRACTION = 0.25
"""Evidence is diffuse if the top reasons hold less than `DIFFUSE_TOP_FRACTION` of all absolute effects, and the
largest holds less than `DIFFUSE_LARGEST_FRACTION` of the change from the baseline."""


def format_count(count: int, noun: str) -> str:
    """Return, for example, ``1 word`` or ``1,200 words``."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_probability(explanation: Explanation, value: float) -> str:
    """Format a model output: a probability as a percentage that never rounds to 0 or 100, and a raw score as it is."""
    if explanation.output == "regression":
        return f"{value:.3g}"
    if value > 0.9995:
        return "over 99.9%"
    if value < 0.0005:
        return "under 0.1%"
    return f"{value:.0%}" if 0.01 <= value <= 0.99 else f"{value:.1%}"


def format_effect(value: float, largest: float = 1.0) -> str:
    """Format an effect with its sign and without an exponent.

    Args:
        value: The effect.
        largest: The largest absolute effect that is shown beside it. A confident model can move its probability by
            less than 0.01 on every word, so decimals are added until `largest` has two significant digits.

    >>> format_effect(3.14), format_effect(-0.257), format_effect(-2e-9), format_effect(0.0012, largest=0.003)
    ('+3.1', '-0.26', '0.00', '+0.0012')
    """
    decimals = 2
    if 0 < largest < 0.1:
        decimals = min(MAX_DECIMALS, 1 - math.floor(math.log10(largest)))
    if round(value, decimals) == 0:
        return "0.00"
    return f"{value:+.1f}" if abs(value) >= 3 else f"{value:+.{decimals}f}"


def _has_single_score(explanation: Explanation) -> bool:
    """Return whether the model outputs one raw score, as a reranker does, and so predicts no class."""
    return explanation.output == "regression" and explanation.class_count == 1


def _format_gold(explanation: Explanation) -> str | None:
    if explanation.gold_labels is None:
        return explanation.gold
    return ", ".join(explanation.gold_labels) or "none"


def format_headline(explanation: Explanation) -> str:
    """Return the prediction, the target and the gold label as one line, for a title."""
    probability = format_probability(explanation, explanation.probability)
    contrast = "" if explanation.versus is None else f" rather than {explanation.versus}"
    predicted = explanation.predicted
    if explanation.predicted_labels is not None:
        predicted = ", ".join(explanation.predicted_labels) or "no label"
    if _has_single_score(explanation):
        headline = f"Score: {probability}"
    elif explanation.target == predicted:
        headline = f"Predicted: {predicted} ({probability}){contrast}"
    else:
        headline = f"Predicted: {predicted} · explaining {explanation.target}{contrast} ({probability})"
    gold = _format_gold(explanation)
    return headline if gold is None else f"{headline} · gold: {gold}"


def describe_synergy(explanation: Explanation, reason: Reason) -> str:
    """Say how the words of `reason` combine. They are redundant if each effect opposes the synergy in sign."""
    if not reason.synergy or explanation.word_effects is None:
        return ""
    if any(explanation.word_effects[position] * reason.synergy >= 0 for position in reason.positions):
        return "acting together"
    has_partial_flip = explanation.flip and set(explanation.flip.positions) < set(reason.positions)
    if has_partial_flip or abs(reason.synergy) < MIN_REDUNDANT_FRACTION * abs(reason.effect):
        return "partly redundant"
    return "either would do" if len(reason.positions) == 2 else "any would do"


def describe_scale(explanation: Explanation) -> str:
    """Return the unit of the effects, for an axis label."""
    if _has_single_score(explanation) and explanation.scale == "output":
        return "the model's score"
    prefixes = {"log-odds": "log-odds of", "output": "the model's output for"}
    prefix = prefixes.get(explanation.scale or "", f"{explanation.method}'s score for")
    contrast = "" if explanation.versus is None else f" against {explanation.versus}"
    return f"{prefix} {explanation.target}{contrast}"


def describe_caveat(explanation: Explanation) -> str | None:
    """Say why no cause can be named, or return None if one can."""
    if not explanation.reasons:
        return _describe_missing_reasons(explanation)
    if explanation.fidelity is not None and explanation.fidelity < MIN_FIDELITY:
        return (
            f"The fit is poor (R² {max(0, explanation.fidelity):.2f} on maskings that it did not see), so no cause is "
            "named. A larger budget= may help."
        )
    if not any(map(_is_significant, explanation.reasons)):
        return "No effect is large beside its standard error, so no cause is named. A larger budget= may help."
    # A span can hide a small cause, and a small flip is one.
    may_have_small_cause = explanation.unresolved or (explanation.flip and _is_small(explanation, explanation.flip))
    if not may_have_small_cause and _is_diffuse(explanation):
        return f"No small cause was found: the estimated effects are spread thinly over many {explanation.unit}s."
    return None


def _describe_missing_reasons(explanation: Explanation) -> str:
    """Only a method that has also masked the whole text can tell ignored words from redundant ones."""
    unit = explanation.unit
    if explanation.baseline is not None:
        return f"No masking that was tried moves the score: the model ignores these {unit}s."
    return (
        f"{explanation.method} gives no single {unit} a score. Either the model ignores these {unit}s, or some can "
        "replace each other. he-fast tells which."
    )


def describe_limitations(explanation: Explanation) -> list[str]:
    """Return sentences on what was not measured: words inside spans, truncated words, and a noisy model's outputs."""
    sentences = []
    if explanation.noise:
        sentences.append(
            f"The model is not deterministic: its score moved by {format_effect(explanation.noise).lstrip('+')} "
            "when the same text was evaluated again, so smaller effects and any flip may be noise."
        )
    if explanation.unresolved and explanation.word_effects is not None:
        if explanation.reasons and _is_diffuse(explanation):
            sentences.append("Most of the effect that was measured lies outside the largest reasons.")
        sentences.append(
            f"{len(explanation.unresolved):,} of the {format_count(len(explanation.seen), explanation.unit)} were "
            "measured only in spans, inside which effects can cancel. A larger budget= splits more spans."
        )
    if truncation := describe_truncation(explanation):
        sentences.append(truncation)
    return sentences


def describe_truncation(explanation: Explanation) -> str | None:
    """Say how many words the model did not read, or return None if it read them all."""
    if not explanation.truncated:
        return None
    total = format_count(len(explanation.words), explanation.unit)
    return f"The model never saw {len(explanation.truncated):,} of the {total}: the text was cut to fit."


def _is_significant(reason: Reason) -> bool:
    """A group always is, because its synergy was measured."""
    return bool(reason.synergy) or abs(reason.effect) >= MIN_Z_SCORE * (reason.standard_error or 0)


def _is_diffuse(explanation: Explanation) -> bool:
    if explanation.word_effects is None or explanation.value is None or explanation.baseline is None:
        return False
    in_reasons = {position for reason in explanation.reasons for position in reason.positions}
    remainder = sum(
        abs(effect)
        for position, effect in enumerate(explanation.word_effects)
        if position not in in_reasons and not math.isnan(effect)
    )
    magnitudes = [abs(reason.effect) for reason in explanation.reasons]
    top_is_small = sum(magnitudes[:TOP_REASON_COUNT]) < DIFFUSE_TOP_FRACTION * (sum(magnitudes) + remainder)
    return top_is_small and magnitudes[0] < DIFFUSE_LARGEST_FRACTION * abs(explanation.value - explanation.baseline)


def shorten_text(text: str, max_length: int) -> str:
    """Return `text` on one line, with an ellipsis in place of its end if it exceeds `max_length`."""
    text = " ".join(text.split())
    return text if len(text) <= max_length else f"{text[: max_length - 1].rstrip()}…"


def shorten_phrase(explanation: Explanation, positions: Positions, max_length: int) -> str:
    """Return the words at `positions` on one line of about `max_length` characters.

    If the units are sentences, each is shortened separately, so that the start of every one remains.
    """
    phrase = " ".join(explanation.phrase(positions).split())
    unit_length = max_length // len(positions)
    if len(phrase) <= max_length or explanation.unit == "word" or unit_length < MIN_QUOTED_UNIT_LENGTH:
        return shorten_text(phrase, max_length)
    return " ".join(shorten_text(explanation.words[position], unit_length) for position in positions)


def _quote_phrase(explanation: Explanation, positions: Positions) -> str:
    """Quote the words at `positions`. A single word that the text repeats gets its ordinal, as in ``the 2nd “bad”``."""
    quote = f"“{shorten_phrase(explanation, positions, MAX_QUOTE_LENGTH)}”"
    words = explanation.words
    occurrences = [position for position in explanation.seen if words[position] == words[positions[0]]]
    if len(positions) > 1 or len(occurrences) < 2:
        return quote
    return f"the {_format_ordinal(occurrences.index(positions[0]) + 1)} {quote}"


def _format_ordinal(number: int) -> str:
    """Append the English ordinal suffix.

    >>> [_format_ordinal(number) for number in (1, 3, 4, 12, 22)]
    ['1st', '3rd', '4th', '12th', '22nd']
    """
    suffixes = {} if number % 100 // 10 == 1 else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{suffixes.get(number % 10, 'th')}"


def _describe_opposite_effects(explanation: Explanation, reason: Reason) -> str:
    """List each word's effect if a group's sum hides more than it shows."""
    if explanation.word_effects is None or not reason.synergy:
        return ""
    effects = [explanation.word_effects[position] for position in reason.positions]
    if sum(map(abs, effects)) <= 2 * abs(reason.effect):
        return ""
    return "the sum of " + " and ".join(format_effect(effect, max(map(abs, effects))) for effect in effects)


def _format_reason(explanation: Explanation, reason: Reason) -> str:
    largest = abs(explanation.reasons[0].effect)
    effect = format_effect(reason.effect, largest)
    if reason.standard_error and (error := format_effect(reason.standard_error, largest)) != "0.00":
        effect += f" ± {error.lstrip('+')}"
    details = filter(
        None, [effect, describe_synergy(explanation, reason), _describe_opposite_effects(explanation, reason)]
    )
    return f"{_quote_phrase(explanation, reason.positions)} ({', '.join(details)})"


def _describe_reasons(explanation: Explanation) -> list[str]:
    """Return one sentence for the supporting reasons and one for the opposing ones. The first names the unit."""
    # A negation has a small effect and a large synergy, and must not be left out.
    ranking = sorted(
        filter(_is_significant, explanation.reasons),
        key=lambda reason: -max(abs(reason.effect), abs(reason.synergy or 0) / 2),
    )
    top_reasons = ranking[:TOP_REASON_COUNT]
    supporting = [reason for reason in top_reasons if reason.effect >= 0]
    opposing = [reason for reason in top_reasons if reason.effect < 0]
    if explanation.unresolved:  # The supporting spans were split more finely, so their effects are smaller.
        supporting = [reason for reason in ranking if reason.effect >= 0]
    if _has_single_score(explanation):
        headings = "Raising the score", "Lowering the score"
    elif explanation.versus is not None:
        headings = f"For {explanation.target}", f"For {explanation.versus}"
    else:
        headings = f"For {explanation.target}", "Against it" if supporting else f"Against {explanation.target}"
    units = {"log-odds": "in log-odds", "output": "in the model's output"}
    unit = units.get(explanation.scale or "", f"as {explanation.method} scores them")
    sentences: list[str] = []
    for heading, reasons in zip(headings, (supporting, opposing)):
        if reasons:
            listing = "; ".join(_format_reason(explanation, reason) for reason in reasons[:MAX_REASONS_PER_SIGN])
            sentences.append(f"{heading}: {listing}." if sentences else f"{heading}, {unit}: {listing}.")
    return sentences


def _is_small(explanation: Explanation, counterfactual: Counterfactual) -> bool:
    return len(counterfactual.positions) <= max(SMALL_SET_WORD_COUNT, SMALL_SET_FRACTION * len(explanation.seen))


def _describe_flip(explanation: Explanation, flip: Counterfactual) -> str:
    removes_everything = len(flip.positions) >= max(2, len(explanation.seen))
    if removes_everything or not _is_small(explanation, flip):
        size = format_count(len(flip.positions), explanation.unit)
        return f"No small change that was tried flips it: the smallest found takes {size}."
    verb = "Removing" if explanation.settings.get("mask") == "del" else "Masking"
    subject = f"{verb} {_quote_phrase(explanation, flip.positions)}"
    probability = format_probability(explanation, flip.probability)
    if explanation.output == "multi-label":
        return f"{subject} takes {flip.predicted} to {probability}."
    return f"{subject} changes the prediction to {flip.predicted} ({probability})."


def _get_unmasked_text(explanation: Explanation) -> str:
    """Return the characters outside every word, such as ``<br>`` tags, which no mask removes."""
    document = explanation.document
    pieces = []
    for text, (first, stop) in zip(get_segments(document.text), document.segment_ranges):
        edges = [0, *chain.from_iterable(document.offsets[first:stop]), len(text)]
        pieces += [text[start:end] for start, end in batched(edges, 2, strict=True)]
    return " ".join(" ".join(pieces).split())


def describe_baseline(explanation: Explanation) -> str:
    """Name the input that `Explanation.baseline` was measured on."""
    if fixed := explanation.settings.get("fixed"):
        return f"{fixed} text alone"
    if explanation.settings.get("mask", "del") != "del":
        return "fully masked text"
    return f"text without its {explanation.unit}s" if _get_unmasked_text(explanation) else "empty text"


def _leans_to_target(explanation: Explanation, baseline: float) -> bool:
    """Return whether the input of `describe_baseline`, whose value is `baseline`, favours the target."""
    flip = explanation.flip
    if flip and explanation.output == "single-label" and flip.probability * (explanation.class_count or 2) < 1:
        return False  # The model predicted an improbable class, so it has a decision threshold that is unknown here.
    if explanation.output == "regression":  # Several classes can have a positive margin.
        return baseline > max([0, *(other.baseline for other in explanation.other_classes)]) + ZERO_TOLERANCE
    is_probability = explanation.scale == "output" and not explanation.versus
    return baseline > (0.5 if is_probability else 0) + ZERO_TOLERANCE


def describe_counterfactuals(explanation: Explanation) -> list[str]:
    """Return sentences on what was measured on the model: the flip, the sufficient words, and the empty text."""
    flip = explanation.flip
    enough = explanation.enough
    if explanation.baseline is None or not (flip or enough):
        return []
    unmasked_text = _get_unmasked_text(explanation)
    remainder = f" (with “{shorten_text(unmasked_text, MAX_UNMASKED_LENGTH)}” left in)" if unmasked_text else ""
    subject = f"The {describe_baseline(explanation)}{remainder}"
    sentences = []
    if flip:
        sentences.append(_describe_flip(explanation, flip))
    elif explanation.reasons:
        direction = ""
        if explanation.versus is not None and explanation.output != "multi-label":
            is_reversed = explanation.versus == explanation.predicted
            direction = f" to {explanation.target if is_reversed else explanation.versus}"
        sentences.append(f"No removal that was tried changes the prediction{direction}.")
    if enough:
        outcome = f"{enough.predicted} at {format_probability(explanation, enough.probability)}"
        if not enough.positions:
            return [*sentences, f"{subject} already gives {outcome}."]
        is_fragment = explanation.unit == "word" and len(enough.positions) < MIN_ENOUGH_WORDS
        if _is_small(explanation, enough) and not is_fragment:
            quote = _quote_phrase(explanation, enough.positions)
            sentences.append(f"{quote[0].upper()}{quote[1:]} alone{remainder} gives {outcome}.")
    if _leans_to_target(explanation, explanation.baseline):
        sentences.append(f"{subject} already leans to {explanation.target}.")
    return sentences


def _describe_prediction(explanation: Explanation) -> str:
    probability = format_probability(explanation, explanation.probability)
    labels = (explanation.predicted,) if explanation.predicted_labels is None else explanation.predicted_labels
    if _has_single_score(explanation):
        sentence = f"The model's score is {probability}"
    elif not labels:
        sentence = f"No label applies: the model gives {explanation.target} {probability}"
    elif labels == (explanation.target,):
        sentence = f"The model predicts {explanation.target} ({probability})"
    else:
        sentence = f"The model predicts {' and '.join(labels)}, and gives {explanation.target} {probability}"
    if explanation.is_error:
        return f"{sentence}; the gold label is {_format_gold(explanation)}."
    return f"{sentence}."


def summarize_explanation(explanation: Explanation) -> str:
    """Return the prediction, its reasons and its counterfactuals as one paragraph that is safe to print."""
    sentences = [_describe_prediction(explanation)]
    if explanation.versus is not None:
        sentences.append(f"This weighs {explanation.target} against {explanation.versus}.")
    caveat = describe_caveat(explanation)
    sentences += [caveat] if caveat else _describe_reasons(explanation)
    sentences += describe_counterfactuals(explanation)
    sentences += describe_limitations(explanation)
    return escape_control_characters(" ".join(sentences))

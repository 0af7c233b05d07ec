"""`hexp.table`: explanations as a tidy DataFrame."""

from collections.abc import Iterator

import pandas as pd

from hexp.errors import check_choice
from hexp.explanation import Explanation
from hexp.reasons import Counterfactual, Reason
from hexp.runs.sources import RunSource, group_by_method
from hexp.summary import describe_caveat

type TableRows = Iterator[dict[str, object]]


def _get_phrase(explanation: Explanation, words: Reason | Counterfactual | None) -> str | None:
    return None if words is None else explanation.phrase(words.positions)


def _join_labels(labels: tuple[str, ...] | None, default: str | None) -> str | None:
    return default if labels is None else ", ".join(labels)


def _build_text_rows(explanation: Explanation) -> TableRows:
    top_reason = None if describe_caveat(explanation) else explanation.reasons[0]
    yield {
        "text": explanation.text,
        "reason": _get_phrase(explanation, top_reason),
        "flip": _get_phrase(explanation, explanation.flip),
        "enough": _get_phrase(explanation, explanation.enough),
        "baseline": explanation.baseline,
        "value": explanation.value,
        "fidelity": explanation.fidelity,
        "calls": explanation.calls,
        "summary": explanation.summary(),
    }


def _build_reason_rows(explanation: Explanation) -> TableRows:
    """Yield a row for each reason, or one empty row if there is none."""
    nodes = {node.positions: node for node in explanation.nodes}
    for rank, reason in enumerate(explanation.reasons, start=1):
        node = nodes.get(reason.positions)
        yield {
            "rank": rank,
            "reason": explanation.phrase(reason.positions),
            **vars(reason),
            "score": None if node is None else node.score,
            "interaction": None if node is None else node.interaction,
        }
    if not explanation.reasons:
        yield dict.fromkeys(
            ("rank", "reason", "positions", "effect", "synergy", "standard_error", "score", "interaction")
        )


def _build_word_rows(explanation: Explanation) -> TableRows:
    ranks = {position: rank for rank, reason in enumerate(explanation.reasons, 1) for position in reason.positions}
    seen_positions = set(explanation.seen)
    for position, (word, (start, end)) in enumerate(zip(explanation.words, explanation.offsets)):
        yield {
            "position": position,
            "word": word,
            "start": start,
            "end": end,
            "seen": position in seen_positions,
            "effect": None if explanation.word_effects is None else explanation.word_effects[position],
            "score": explanation.word_scores[position],
            "rank": ranks.get(position),
        }


_ROW_BUILDERS = {"reason": _build_reason_rows, "text": _build_text_rows, "word": _build_word_rows}


def table(run: RunSource, per: str = "reason") -> pd.DataFrame:
    """Convert explanations to a DataFrame.

    Args:
        run: A run, a run's directory, a list of explanations, or a list or dict of several runs.
        per: What one row describes: a ``reason``, a ``text`` or a ``word``.

    Returns:
        The table. In every row, ``row`` is the text's index in its run, ``unseen`` is the number of its truncated
        words, and ``scale`` is the scale of its effects. For a multi-label model, ``predicted`` and ``gold`` list
        every label. A word with an ``effect`` and no ``score`` has an equal share of its span's effect.

    Raises:
        InputError: `per` is unknown, or `run` holds no explanations.
    """
    check_choice("per", per, _ROW_BUILDERS)
    rows = []
    for method, explanations in group_by_method(run).items():
        for row, explanation in enumerate(explanations):
            text_columns = {
                "row": row,
                "id": explanation.id,
                "method": method,
                "model": explanation.model,
                "predicted": _join_labels(explanation.predicted_labels, default=explanation.predicted),
                "gold": _join_labels(explanation.gold_labels, default=explanation.gold),
                "target": explanation.target,
                "probability": explanation.probability,
                "unseen": len(explanation.truncated),
            }
            rows += [
                text_columns | columns | {"scale": explanation.scale} for columns in _ROW_BUILDERS[per](explanation)
            ]
    frame = pd.DataFrame(rows)
    return frame.astype({"rank": "Int64"}) if "rank" in frame else frame

"""A generated corpus whose labels are known by construction, for when no public data set is available."""

import random
from collections.abc import Callable

from hexp.errors import check_choice
from hexp.text import Pair, Text

_ASPECTS = ["film", "plot", "cast", "script", "ending", "soundtrack", "meal", "service", "room", "dialogue"]
_ADJECTIVES = {
    "positive": ["good", "great", "lovely", "clever", "moving", "superb", "charming", "fresh"],
    "negative": ["bad", "dull", "awful", "clumsy", "boring", "bland", "tedious", "stale"],
}
_DEGREES = ["", "", "very ", "really ", "rather "]
_OPENINGS = ["", "", "honestly ", "overall ", "to me ", "last night "]
_TOPICS = {
    "World": ("minister envoy senate president embassy", "signs debates vetoes", "treaty ceasefire election"),
    "Sports": ("striker goalkeeper coach sprinter champion", "wins loses hosts", "final derby tournament"),
    "Business": ("bank retailer investor insurer airline", "raises cuts forecasts", "profits dividends prices"),
    "Sci/Tech": ("engineer astronomer laboratory programmer", "tests patches builds", "software telescope chip"),
}
_TIME_PHRASES = ["on Monday", "after long delay", "in spring", "once again", "ahead of schedule", "to wide surprise"]
_ACTOR_HYPERNYMS = {
    "dog": "animal",
    "cat": "animal",
    "horse": "animal",
    "chef": "person",
    "pilot": "person",
    "nurse": "person",
}
_ACTION_HYPERNYMS = {"sleeps": "rests", "naps": "rests", "runs": "moves", "jumps": "moves", "swims": "moves"}
_ADVERBS = ["outside", "indoors", "alone", "today", "happily", "nearby"]

_NEGATION_PROBABILITY = 0.2
_DRAW_COUNT = 8000
_EVALUATION_SPLITS = ("validation", "validation_matched", "validation_mismatched", "test")
_EVALUATION_SPLIT_DIVISOR = 16


def _generate_review(rng: random.Random) -> tuple[Text, str]:
    """``not`` reverses an adjective, and the clause after ``but`` decides the label."""

    def generate_clause(label: str) -> str:
        is_negated = rng.random() < _NEGATION_PROBABILITY
        adjective = rng.choice(_ADJECTIVES[_invert_label(label) if is_negated else label])
        verb = "was not" if is_negated else "was"
        return f"the {rng.choice(_ASPECTS)} {verb} {rng.choice(_DEGREES)}{adjective}"

    label = rng.choice(list(_ADJECTIVES))
    agreeing_clauses = [f"{generate_clause(label)} and " for _ in range(2)]
    contrasting_clause = f"{generate_clause(_invert_label(label))} but "
    first_clause = rng.choice(["", *agreeing_clauses, contrasting_clause])
    return rng.choice(_OPENINGS) + first_clause + generate_clause(label), label


def _invert_label(label: str) -> str:
    return "negative" if label == "positive" else "positive"


def _generate_headline(rng: random.Random) -> tuple[Text, str]:
    label = rng.choice(list(_TOPICS))
    subject, verb, noun = (rng.choice(words.split()) for words in _TOPICS[label])
    noun_adjective = rng.choice(["new", "major", "first", "surprise", "second", "local"])
    subject_adjective = rng.choice(["top", "former", "young", "leading"])
    return f"{subject_adjective} {subject} {verb} {noun_adjective} {noun} {rng.choice(_TIME_PHRASES)}", label


def _generate_pair(rng: random.Random) -> tuple[Text, str]:
    actor = rng.choice(list(_ACTOR_HYPERNYMS))
    action = rng.choice(list(_ACTION_HYPERNYMS))
    adverb, other_adverb = rng.sample(_ADVERBS, 2)
    claim = f"{rng.choice([actor, _ACTOR_HYPERNYMS[actor]])} {rng.choice([action, _ACTION_HYPERNYMS[action]])}"
    hypotheses = {
        "entailment": f"Some {claim}",
        "contradiction": f"No {claim}",
        "neutral": f"Some {claim} {other_adverb}",
    }
    label = rng.choice(list(hypotheses))
    adjective = rng.choice(["", "young ", "tired ", "small "])
    return Pair(f"A {adjective}{actor} {action} {adverb}", hypotheses[label]), label


GENERATORS: dict[str, Callable[[random.Random], tuple[Text, str]]] = {
    "demo-reviews": _generate_review,
    "demo-headlines": _generate_headline,
    "demo-pairs": _generate_pair,
}


def generate_split(name: str, split: str) -> dict[Text, str]:
    """Return the label of each text in a split of the corpus `name`. No text is in two splits."""
    check_choice("split", split, ["train", *_EVALUATION_SPLITS])
    rng = random.Random(name)
    rows = list(dict(GENERATORS[name](rng) for _ in range(_DRAW_COUNT)).items())
    rng.shuffle(rows)
    split_size = len(rows) // _EVALUATION_SPLIT_DIVISOR
    if split == "train":
        return dict(rows[split_size * len(_EVALUATION_SPLITS) :])
    start = split_size * _EVALUATION_SPLITS.index(split)
    return dict(rows[start : start + split_size])

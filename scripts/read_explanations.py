"""Print forty explanations by HE-fast, half of them of mistakes, with the verdict that each was given and the tally.

The question for each was whether it says something true that would go into a bug report. The verdicts are
model-labelled, and are for version 3 of the method. The explanations take about 10 minutes on one core. They are
saved, so a second run takes seconds.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import hexp
from hexp.experiments import NLI_MODEL, SST2_MODEL, load_data

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VERDICTS = USEFUL, PARTLY, NOTHING, MISLEADING = "useful", "partly useful", "says nothing", "misleading"

VERDICTS_BY_SOURCE = {
    (SST2_MODEL, "sst2", "validation"): {
        USEFUL: (87, 93, 95, 115, 2, 3, 5, 10),
        PARTLY: (64, 107, 8, 9),
    },
    (NLI_MODEL, "mnli", "validation_matched"): {
        USEFUL: (29, 42, 5),
        PARTLY: (38, 41, 1, 2, 3),
    },
    (SST2_MODEL, "yelp_polarity", "test"): {
        USEFUL: (134, 185, 264, 302, 14, 16, 4, 15),
        PARTLY: (9, 12, 2, 3),
        NOTHING: (5,),
    },
    (SST2_MODEL, "imdb", "test"): {
        USEFUL: (5,),
        PARTLY: (217, 16),
    },
}
"""Row indices. They are each split's first mistakes and first correct predictions within ranges of lengths."""

RERANKER_CASES = (
    (
        "when was the Eiffel Tower built",
        "Work on the tower began in 1887, and Eiffel's firm finished it in 1889.",
        True,
        USEFUL,
    ),
    (
        "side effects of ibuprofen",
        "Ibuprofen can upset the stomach, and long use may cause ulcers or kidney damage.",
        True,
        USEFUL,
    ),
    (
        "flights from Paris to Rome",
        "Cheap flights from Rome to Paris leave every morning and take about two hours.",
        False,
        USEFUL,
    ),
    (
        "cake recipe without eggs",
        "This cake recipe needs four eggs, and it will not rise without butter and sugar.",
        False,
        USEFUL,
    ),
)
"""A query, a passage, whether it is relevant, and the verdict. These were written for this script."""


def explain_cases(output_directory: Path) -> Iterator[tuple[str, hexp.Explanation, bool, str]]:
    """Yield each case's name, its explanation, whether the model is wrong, and the verdict."""
    pairs = [(query, passage) for query, passage, _, _ in RERANKER_CASES]
    run = hexp.explain_many(hexp.load(RERANKER), pairs, fixed="first", out=output_directory / "reranker")
    for index, (explanation, (_, _, is_relevant, verdict)) in enumerate(zip(run, RERANKER_CASES, strict=True)):
        yield f"reranker {index}", explanation, (explanation.probability > 0) != is_relevant, verdict
    for (model_name, data_name, split), rows_by_verdict in VERDICTS_BY_SOURCE.items():
        verdict_by_row = {row: verdict for verdict, rows in rows_by_verdict.items() for row in rows}
        data = load_data(data_name, split).take(verdict_by_row)
        run = hexp.explain_many(hexp.load(model_name), data.texts, labels=data.labels, out=output_directory / data_name)
        for explanation, (row, verdict) in zip(run, verdict_by_row.items(), strict=True):
            yield f"{data_name} {row}", explanation, bool(explanation.is_error), verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/read-explanations"), help="where to save explanations")
    tally: Counter[tuple[bool, str]] = Counter()
    for name, explanation, is_error, verdict in explain_cases(parser.parse_args().out):
        print(f"{name}, {len(explanation.words)} words: {verdict}\n{explanation.text}\n{explanation.summary()}\n")
        tally[is_error, verdict] += 1
    print("| Verdict | Mistakes | Correct predictions |\n| --- | ---: | ---: |")
    for verdict in VERDICTS:
        print(f"| {verdict} | {tally[True, verdict]} | {tally[False, verdict]} |")


if __name__ == "__main__":
    main()

"""Time and memory at the usual size, and at ten times that.

Each figure is one run in a process of its own, with a function that costs next to nothing as the classifier. Memory is
the process's peak, Python and the libraries included.
"""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import openpyxl

import hexp
from benchmark.timing import Rows, load_keyword_model, make_numbered_text, measure_seconds

type Workload = Callable[[], object]


def prepare_text_file(name: str, format_line: Callable[[int], str], count: int, directory: Path) -> Workload:
    header = "id,text\n" if name.endswith(".csv") else ""
    (directory / name).write_text(header + "".join(f"{format_line(i)}\n" for i in range(count)))
    return partial(hexp.read_texts, directory / name)


def prepare_workbook(formatted: bool, count: int, directory: Path) -> Workload:
    book = openpyxl.Workbook()
    for row in range(1, count + 2):
        book.active.cell(row, 1, "text" if row == 1 else f"a good film {row}")
        if formatted:
            book.active[f"XFD{row}"].number_format = "@"
    book.active["XFD1"] = None if formatted else "x"
    book.save(directory / "t.xlsx")
    return partial(hexp.read_texts, directory / "t.xlsx")


def prepare_explanation(method: str, count: int, directory: Path) -> Workload:
    return partial(hexp.explain, load_keyword_model(), make_numbered_text(count), method)


def prepare_sentences(count: int, directory: Path) -> Workload:
    return partial(hexp.explain, load_keyword_model(), "It was 7 here. " * count, unit="sentence", budget=100)


def prepare_stored_tree(count: int, directory: Path) -> Workload:
    def explain_and_serialize() -> None:
        explanation = hexp.explain(load_keyword_model(), make_numbered_text(count), budget=2 * count)
        assert explanation.levels[len(explanation.levels) // 2].groups
        print(f"{len(json.dumps(explanation.to_dict())) / 1e6:.2f} MB of JSON;", end=" ")

    return explain_and_serialize


def prepare_run(count: int, directory: Path) -> Workload:
    return partial(
        hexp.explain_many, load_keyword_model(), [f"{make_numbered_text(20)} {i}" for i in range(count)], "loo"
    )


CASES: dict[str, tuple[int, Callable[[int, Path], Workload]]] = {
    "CSV, rows": (
        50_000,
        partial(prepare_text_file, "t.csv", lambda i: f"{i},a rather good film about row number {i}"),
    ),
    "JSON Lines with a key for each record": (
        600,
        partial(prepare_text_file, "t.jsonl", lambda i: json.dumps({"text": "good film", f"tag{i}": 1})),
    ),
    "xlsx with a stray cell in column XFD, rows": (500, partial(prepare_workbook, False)),
    "xlsx formatted out to column XFD, rows": (200, partial(prepare_workbook, True)),
    "`he-fast`, words": (100, partial(prepare_explanation, "he-fast")),
    "`he-fast` with `budget=100`, sentences": (3200, prepare_sentences),
    "`he-fast` with a `budget` of 2 calls a word, stored, and one level read; words": (1000, prepare_stored_tree),
    "`loo`, words (each call reads them all)": (1000, partial(prepare_explanation, "loo")),
    "`lime`, words": (800, partial(prepare_explanation, "lime")),
    "`explain_many` with `loo`, texts": (1000, prepare_run),
}


def generate_rows() -> Rows:
    yield "What", "Size", "Time and memory", "Ten times that"
    for name, (size, _) in CASES.items():
        command = [sys.executable, "-m", "benchmark.scale", name]
        yield (
            name,
            f"{size:,}",
            *(subprocess.check_output([*command, str(count)], text=True).strip() for count in (size, 10 * size)),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary_directory:
        assert hexp.read_texts and hexp.explain_many(load_keyword_model(), ["warming up"])
        (seconds,) = measure_seconds(CASES[sys.argv[1]][1](int(sys.argv[2]), Path(temporary_directory)), repeats=1)
    # Linux only. Unlike getrusage, this does not start from the parent's peak.
    peak_kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(f"{seconds:.2f} s, {peak_kilobytes / 1000:.0f} MB")

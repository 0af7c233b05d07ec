"""A cold start.

Each figure is the wall-clock time of a new Python process on every core, the median of five interleaved repeats. The
model is DistilBERT on the CPU, already downloaded, and the text has 20 words.
"""

import compileall
import subprocess
import sys
from functools import partial

import hexp
from benchmark.timing import TEXT, Rows, measure_seconds
from hexp.experiments import SST2_MODEL

LOAD_SCRIPT = f"import hexp; model = hexp.load({SST2_MODEL!r}, device='cpu')"
SCRIPTS = {
    "A first prediction by transformers' pipeline": (
        f"from transformers import pipeline; pipeline('text-classification', {SST2_MODEL!r}, device='cpu')({TEXT!r})"
    ),
    "`import hexp`": "import hexp",
    "`hexp.load`, with its checks": LOAD_SCRIPT,
    "`hexp.load` and a first explanation": f"{LOAD_SCRIPT}; hexp.explain(model, {TEXT!r})",
}


def generate_rows() -> Rows:
    yield "From Python's start", "Seconds", "Against the pipeline"
    compileall.compile_dir(hexp.__path__[0], quiet=1)  # An installed package has bytecode, as transformers does.
    commands = [partial(subprocess.run, [sys.executable, "-c", script], check=True) for script in SCRIPTS.values()]
    all_seconds = measure_seconds(*commands, repeats=5)
    for name, seconds in zip(SCRIPTS, all_seconds):
        yield name, f"{seconds:.2f}", f"{seconds / all_seconds[0]:.2f}×"

"""Run benchmarks by name, and write each to figures/hexp/benchmark-NAME.md. Run it on an idle machine.

A benchmark is a module with `generate_rows`. Its docstring is the title and the method of its page. This process
uses one thread.
"""

import os
import platform
import re
import sys
import warnings
from importlib import import_module
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from hexp.experiments import committed_folder
from hexp.experiments.reporting.typesetting import format_markdown_table
from hexp.models.devices import supports_bfloat16
from hexp.progress import hide_progress

DEFAULT_BENCHMARKS = ["model", "start", "linear", "features", "overhead", "scale", "browser", "planted"]
if torch.cuda.is_available():
    DEFAULT_BENCHMARKS.append("gpu")


def describe_machine(name: str) -> str:
    """Name the processor. Cloud processors of several generations share a name, so Linux's family number is added."""
    if name == "gpu":
        return f"one {torch.cuda.get_device_name()}"
    details = [f"{os.cpu_count()} cores of {torch.cpu.get_capabilities()['cpu_name']}"]
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists() and (match := re.search(r"cpu family\s*: (\d+)", cpu_info.read_text())):
        details.append(f"family {match[1]}")
    details.append("with hardware bfloat16" if supports_bfloat16(torch.device("cpu")) else "without hardware bfloat16")
    return ", ".join(details)


def run_benchmark(name: str) -> None:
    module = import_module(f"benchmark.{name}")
    rows = []
    for row in module.generate_rows():
        print(*row, sep=" | ", flush=True)
        rows.append(row)
    title, _, method = module.__doc__.partition("\n\n")
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    paragraphs = [
        f"### {title.removesuffix('.')}",
        f"`make benchmark PARTS={name}` on {describe_machine(name)}; {versions}.",
        method.strip(),
        format_markdown_table(rows),
    ]
    path = committed_folder().parent / "hexp" / f"benchmark-{name}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


warnings.simplefilter("ignore")
torch.set_num_threads(1)
with hide_progress(), threadpool_limits(1):
    for benchmark_name in sys.argv[1:] or DEFAULT_BENCHMARKS:
        run_benchmark(benchmark_name)

"""Run notebooks top to bottom, each in a fresh kernel."""

import argparse
import base64
import io
import os
import re
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
WARNING_PATTERN = re.compile(r"^\S.*?\.py:\d+: (\w+: .*)\n  .*\n", re.MULTILINE)
"""A warning as Python prints it, between a file's path and a line of source."""


def quantize_png(encoded_png: str) -> str:
    """Return a base64 PNG with a palette of 256 colours, which takes a third of the space."""
    buffer = io.BytesIO()
    image = Image.open(io.BytesIO(base64.b64decode(encoded_png)))
    image.convert("RGB").quantize(256).save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def is_displayed_widget(output: nbformat.NotebookNode) -> bool:
    """Return whether `output` is a widget shown by ``display``, as opposed to a cell's result."""
    return output.output_type == "display_data" and WIDGET_MIME_TYPE in output.data


def execute_notebook(path: Path) -> nbformat.NotebookNode:
    """Run a notebook, and return it without outputs that depend on this machine or need a live kernel."""
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    options = {"timeout": None, "record_timing": False, "coalesce_streams": True}
    NotebookClient(notebook, resources=resources, **options).execute()
    notebook.metadata = {"kernelspec": notebook.metadata["kernelspec"], "language_info": {"name": "python"}}
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if not is_displayed_widget(output)]
        for output in cell.get("outputs", []):
            if output.get("name") == "stderr":
                output["text"] = WARNING_PATTERN.sub(r"\1\n", output["text"])
            if "image/png" in output.get("data", {}):
                output["data"]["image/png"] = quantize_png(output["data"]["image/png"])
            if WIDGET_MIME_TYPE in output.get("data", {}):
                output["data"] = {"text/plain": "Run this cell to use the widget."}
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", help="such as 00 03 (default: all)")
    parser.add_argument("--in-place", action="store_true", help="store the outputs in notebooks/")
    arguments = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    paths = [path for number in arguments.numbers or [""] for path in sorted(ROOT.glob(f"notebooks/{number}*.ipynb"))]
    if not paths:
        parser.error("no notebook matches")
    for path in paths:
        start_time = time.perf_counter()
        output_path = path if arguments.in_place else ROOT / "runs" / "notebooks" / path.name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(execute_notebook(path), output_path)
        print(f"{output_path.relative_to(ROOT)}: {time.perf_counter() - start_time:.0f} s", flush=True)


if __name__ == "__main__":
    main()

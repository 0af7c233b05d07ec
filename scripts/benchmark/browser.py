"""The browser on a run of 20,000 texts.

The run is 100 HE-fast explanations of 20 words, each stored under 200 ids. The front end runs in headless Chromium, so
the time that Jupyter takes to transfer the data is not counted.
"""

import copy
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import hexp
from benchmark.timing import Rows, load_keyword_model, make_numbered_text, measure_seconds
from hexp.runs.run_directory import EXPLANATIONS_FILENAME
from hexp.storage import encode_json_line
from hexp.views.html import bundle_script, read_asset

DISTINCT_TEXT_COUNT = 100
ROW_COUNT = 20_000
DETAIL_REQUEST = {"type": "detail", "run": 0, "row": 12_345}

SET_UP_SCRIPT = """async ([script, data, reply]) => {
  const widget = await import(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
  let listener;
  const model = {
    get: (name) => ({ data, saved_state: "{}" })[name],
    set() {},
    save_changes() {},
    on: (event, callback) => (listener = callback),
    send: ({ requestId }) => listener({ ...reply, requestId }),
  };
  window.mountWidget = () => widget.default.render({ model, el: document.body });
  window.setControl = (label, value, eventType) => {
    const control = document.querySelector(`[aria-label=${label}]`);
    control.value = value;
    control.dispatchEvent(new Event(eventType));
  };
}"""
TIMING_SCRIPT = """async (action) => {
  const start = performance.now();
  eval(action);
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return (performance.now() - start) / 1000;
}"""
ACTIONS = {
    "The front end starts": "mountWidget()",
    "A step": "[...document.querySelectorAll('button')].find((button) => button.textContent === 'Next').click()",
    "A sort": "setControl('Order', 'errors first', 'change')",
    "A search": "setControl('Search', 'w18', 'input')",
    "A filter": "setControl('Outcome', 'wrong', 'change')",
}


def write_run(directory: Path) -> None:
    """Store `ROW_COUNT` explanations in `directory`."""
    texts = [f"{make_numbered_text(19)} text{index}" for index in range(DISTINCT_TEXT_COUNT)]
    labels = ["ab"[index % 2] for index in range(DISTINCT_TEXT_COUNT)]
    explanations = list(hexp.explain_many(load_keyword_model(), texts, labels=labels, out=directory))
    with (directory / EXPLANATIONS_FILENAME).open("wb") as file:
        for row in range(ROW_COUNT):
            explanation = copy.replace(explanations[row % DISTINCT_TEXT_COUNT], id=row)
            file.write(encode_json_line({"row": row, "explanation": explanation.to_dict(), "metrics": {}}))


def generate_rows() -> Rows:
    """Yield the header and the rows of the benchmark's table."""
    yield "What", "Seconds"
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        write_run(Path(directory))
        widget = hexp.browse(directory)
        open_seconds, reply_seconds = measure_seconds(
            lambda: hexp.browse(directory), lambda: widget.handle_request(DETAIL_REQUEST)
        )
        yield "`hexp.browse(directory)` in the kernel", f"{open_seconds:.2f}"
        yield "The kernel answers for one text", f"{reply_seconds:.3f}"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_style_tag(content=read_asset("style.css"))
        page.evaluate(SET_UP_SCRIPT, [bundle_script("widget"), widget.data, widget.handle_request(DETAIL_REQUEST)])
        for description, action in ACTIONS.items():
            yield description, f"{page.evaluate(TIMING_SCRIPT, action):.3f}"

"""The widget in real JupyterLab, driven by headless Chromium."""

import json
import os
import re
import secrets
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests.views.helpers import TIMEOUT_SECONDS, wait_until

WIDGET_CELL = """import hexp
from tests.toys import load_toy_model, score_by_keywords
model = load_toy_model(score_by_keywords)
texts = ["not at all good", "a good day", "really not bad", "bad <b>food</b> for $5 or $6"]
runs = hexp.explain_many(model, texts, ["he-fast", "he-loo"], labels=["no", "yes", "no", "no"])
hexp.browse(runs, model)"""
PROGRESS_CELL = """import hexp.progress
hexp.progress.DELAY_SECONDS = 0
with hexp.progress.show_progress("counting", 3, "text") as advance:
    advance(3)"""
CELLS = [PROGRESS_CELL, WIDGET_CELL, "'the last cell'"]
SERVER_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
NOTEBOOK_SHORTCUTS = ["m", "x", "d", "d", "a", "j", "ArrowUp", "ArrowDown"]
"""To Markdown, cut, delete, insert above, and three ways to select another cell."""
CONTROL_SELECTOR = "button:enabled, select, input, textarea, summary, [tabindex='0']"
RECORD_COMMANDS_SCRIPT = """() => {
  window.notebookCommands = [];
  jupyterapp.commands.commandExecuted.connect((_, { id }) => id.startsWith("notebook:") && notebookCommands.push(id));
}"""


def read_server_url(runtime_directory, server):
    """Return the server's URL, or None until it has written its information file completely."""
    assert server.poll() is None
    for path in runtime_directory.glob("jpserver-*.json"):
        if (content := path.read_text()).endswith("}"):
            return json.loads(content)["url"]
    return None


@pytest.fixture(scope="module")
def notebook_url(tmp_path_factory):
    """Start a JupyterLab that listens on loopback and makes no network request."""
    directory = tmp_path_factory.mktemp("lab")
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), directory / "test.ipynb")
    settings_path = (
        directory / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    )
    settings_path.parent.mkdir(parents=True)
    settings_path.write_text('{"fetchNews": "false"}')
    token = secrets.token_hex()
    environment = os.environ | {f"JUPYTER_{name}_DIR": str(directory / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[2])}
    environment.pop("TQDM_DISABLE", None)
    command = [sys.executable, "-m", "jupyterlab", *SERVER_OPTIONS]
    with subprocess.Popen(command, cwd=directory, env=environment) as server:
        try:
            server_url = wait_until(lambda: read_server_url(directory / "RUNTIME", server))
            yield f"{server_url}lab/tree/test.ipynb?token={token}"
        finally:
            server.terminate()


def execute_command(page, name, **arguments):
    page.evaluate("async ([name, args]) => { await jupyterapp.commands.execute(name, args); }", [name, arguments])


@pytest.fixture(scope="module")
def page(chromium, notebook_url):
    """The notebook with its cells run. Starting it is slow, so the tests share it."""
    page = chromium.new_page(viewport={"width": 1400, "height": 1700})
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.goto(notebook_url)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")
    execute_command(page, "application:toggle-left-area")
    execute_command(page, "notebook:run-all-cells")
    expect(page.locator(".hexp-panel").first).to_contain_text("not … good")
    yield page
    page.close()


@pytest.fixture
def widget(page):
    widget = page.locator(".hexp")
    widget.get_by_role("button", name="Clear").click()
    widget.get_by_label("Show").select_option(index=0)
    widget.get_by_label("View").select_option("reasons")
    return widget


def test_progress_bar_leaves_no_widget_in_the_notebook(page):
    outputs = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells[0].outputs")
    assert {output["output_type"] for output in outputs} == {"stream"}


def test_widget_keeps_dollar_signs_and_follows_the_theme(page, widget, save_screenshot):
    expect(widget.get_by_role("listbox")).to_contain_text("bad <b>food</b> for $5 or $6")
    for theme, text_color in (("Dark", r"rgba?\(255, 255, 255"), ("Light", r"rgba?\(0, 0, 0")):
        execute_command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        expect(widget).to_have_css("color", re.compile(text_color))
        save_screenshot(widget, f"widget-{theme.lower()}")


def test_edits_drafts_and_filters_survive_a_reload(page, widget):
    text_area = widget.get_by_label("Text", exact=True)
    widget.get_by_label("Outcome").select_option("wrong")
    expect(text_area).to_have_value("really not bad")
    text_area.fill("this is not very good")
    widget.get_by_role("button", name="Explain again").click()
    expect(widget.locator(".hexp-panel").first).to_contain_text("Predicted: no")
    text_area.fill("my draft")
    widget.locator(".hexp-knock-out").get_by_text("not").click()
    expect(widget.locator(".hexp-result")).to_contain_text("the prediction is yes")
    execute_command(page, "docmanager:save")
    page.reload()
    expect(text_area).to_have_value("my draft")
    expect(widget.get_by_label("Outcome")).to_have_value("wrong")
    expect(widget.locator(".hexp-result")).to_contain_text("With “not” removed, the prediction is yes")


def test_keys_on_any_control_never_reach_the_notebook(page, widget):
    def press_shortcuts():
        for key in NOTEBOOK_SHORTCUTS:
            page.keyboard.press(key)

    page.evaluate(RECORD_COMMANDS_SCRIPT)
    text_area = widget.get_by_label("Text", exact=True)
    for clicked in (".hexp-summary", ".hexp-matrix button", "[role=option]", ".hexp-knock-out button", ".hexp-axis"):
        widget.locator(clicked).first.click()
        press_shortcuts()
    widget.get_by_role("button", name="Clear").click()

    # Keys change what some controls select, so each is found again by a description of its kind.
    describe_controls = """(controls) => controls.filter((control) => control.checkVisibility()).map((control) => {
      const name = control.matches("select, input, textarea") ? `[aria-label="${control.ariaLabel}"]` : "";
      const attributes = ["role", "data-node", "data-bar", "data-filters", "data-measure", "aria-pressed"];
      return control.localName + name + attributes.filter((a) => control.hasAttribute(a)).map((a) => `[${a}]`).join("");
    })"""
    tested = set()
    for view in ("reasons", "tree", "levels"):
        widget.get_by_label("View").select_option(view)
        expect(text_area).to_be_visible()
        selectors = set(widget.locator(CONTROL_SELECTOR).evaluate_all(describe_controls))
        for selector in sorted(selectors - tested):
            control = widget.locator(f"{selector}:visible").first
            value = control.input_value() if selector.startswith("select") else None
            control.focus()
            press_shortcuts()
            if value is not None:
                control.select_option(value)
            if "Search" in selector:
                control.fill("")
            expect(widget.locator("[aria-busy]")).to_have_count(0)
        tested |= selectors
    assert {'input[aria-label="Level"]', 'select[aria-label="Order"]', "div[role]", "summary"} <= tested
    assert page.evaluate("notebookCommands") == []

    # The same key does act outside the widget, so the check above can fail.
    page.locator(".jp-InputPrompt").last.click()
    page.keyboard.press("m")
    page.wait_for_function("notebookCommands.length > 0")
    assert page.evaluate("notebookCommands") == ["notebook:change-cell-to-markdown"]

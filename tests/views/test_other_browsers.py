"""The report's layout and "Save picture" in Firefox and WebKit, driven through WebDriver."""

import base64
import io
import os
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By

import hexp
from tests.toys import load_toy_model, score_by_keywords
from tests.views.helpers import create_span_tree, require_program, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:setting remote_server_addr")  # Selenium's WebKit driver does that.

PICTURE_MARGIN = 12
INTERCEPT_DOWNLOAD_SCRIPT = """
HTMLAnchorElement.prototype.click = async function () {
  const reader = new FileReader();
  reader.onload = () => (window.download = { filename: this.download, dataUrl: reader.result });
  reader.readAsDataURL(await (await fetch(this.href)).blob());
};"""


@contextmanager
def start_firefox(download_directory):
    options = webdriver.FirefoxOptions()
    options.binary_location = require_program("firefox-esr", "firefox")
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)  # 2 selects browser.download.dir.
    options.set_preference("browser.download.dir", str(download_directory))
    service = webdriver.FirefoxService(executable_path=require_program("geckodriver"))
    with webdriver.Firefox(options=options, service=service) as driver:
        yield driver


@contextmanager
def start_webkit(download_directory):
    """WebKitGTK has no headless mode, so it runs on a virtual display."""
    driver_path = require_program("WebKitWebDriver")
    command = [require_program("Xvfb"), "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "1400x1200x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as display:
        try:
            environment = os.environ | {"DISPLAY": f":{display.stdout.readline().strip()}", "NO_AT_BRIDGE": "1"}
            service = webdriver.WebKitGTKService(executable_path=driver_path, env=environment)
            with webdriver.WebKitGTK(options=webdriver.WebKitGTKOptions(), service=service) as driver:
                yield driver
        finally:
            display.terminate()


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=[start_firefox, start_webkit], ids=["firefox", "webkit"])
def driver(request, download_directory, tmp_path_factory):
    """A browser that shows a span tree beside layers."""
    layers = hexp.explain(load_toy_model(score_by_keywords), "a waste of good", "he-loo", gold="no")
    path = hexp.report([create_span_tree(), layers], tmp_path_factory.mktemp("report") / "report.html")
    with request.param(download_directory) as driver:
        driver.set_window_size(1200, 1000)
        driver.get(path.as_uri())
        wait_until(lambda: find_elements(driver, ".hexp-layer"))
        yield driver


def find_elements(driver, selector):
    return driver.find_elements(By.CSS_SELECTOR, selector)


def download_picture(driver, download_directory):
    """Click "Save picture", and return the file's name and content."""
    button = driver.find_element(By.XPATH, "//button[text()='Save picture']")
    if isinstance(driver, webdriver.Firefox):
        button.click()
        (path,) = wait_until(lambda: [path for path in download_directory.glob("*.png") if path.stat().st_size])
        return path.name, path.read_bytes()
    # WebKitGTK's demo browser opens a dialog for each download, which WebDriver cannot answer.
    driver.execute_script(INTERCEPT_DOWNLOAD_SCRIPT)
    button.click()
    download = wait_until(lambda: driver.execute_script("return window.download"))
    return download["filename"], base64.b64decode(download["dataUrl"].partition(",")[2])


def test_trees_stand_side_by_side_with_groups_above_their_words(driver):
    left, right = (panel.rect for panel in find_elements(driver, ".hexp-panels .hexp-panel"))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    word_lefts = [word.rect["x"] for word in find_elements(driver, ".hexp-word")]
    span_lefts = [span.rect["x"] for span in find_elements(driver, ".hexp-span")]
    top_layer_lefts = [box.rect["x"] for box in find_elements(driver, ".hexp-layer .hexp-box")[:4]]
    assert [*span_lefts, *top_layer_lefts] == pytest.approx([*word_lefts[:3], *word_lefts[4:]], abs=1)
    clipped = (
        "return [...document.querySelectorAll('html, .hexp-box')].filter((box) => box.scrollWidth > box.clientWidth)"
    )
    assert driver.execute_script(clipped) == []


def test_save_picture_matches_the_screen(driver, download_directory):
    filename, content = download_picture(driver, download_directory)
    assert filename == "sffa-he-loo-text-0-tree.png"
    if directory := os.environ.get("HEXP_SCREENSHOTS"):
        Image.open(io.BytesIO(content)).save(f"{directory}/saved-{driver.name}.png")
        driver.save_screenshot(f"{directory}/screen-{driver.name}.png")
    picture = Image.open(io.BytesIO(content)).convert("RGB").reduce(2)
    (panels,) = find_elements(driver, ".hexp-panels")

    def compute_correlation_with_screen():
        left, top, width, height = (round(panels.rect[name]) for name in ("x", "y", "width", "height"))
        window = Image.open(io.BytesIO(driver.get_screenshot_as_png())).convert("RGB")
        screenshot = window.crop((left, top, left + width, top + height))
        saved = picture.crop((PICTURE_MARGIN, PICTURE_MARGIN, PICTURE_MARGIN + width, PICTURE_MARGIN + height))
        # Averaging over blocks of pixels removes the differences in antialiasing.
        return np.corrcoef([np.asarray(image.reduce(8)).ravel() for image in (screenshot, saved)])[0, 1]

    # WebKit's first screenshot can lag behind the page.
    wait_until(lambda: compute_correlation_with_screen() > 0.95)


def test_narrow_page_stacks_the_panels_without_overflow(driver):
    """The body is narrowed, because a desktop browser's window cannot be as narrow as a phone."""
    script = """
        document.body.style.width = "340px";
        const panels = [...document.querySelectorAll(".hexp-panels .hexp-panel")];
        const boxes = panels.map((panel) => panel.getBoundingClientRect().toJSON());
        const overflow = document.body.scrollWidth - document.body.clientWidth;
        document.body.style.width = "";
        return [...boxes, overflow];"""
    first, second, overflow = driver.execute_script(script)
    assert first["x"] == second["x"] and first["bottom"] <= second["y"]
    assert overflow == 0

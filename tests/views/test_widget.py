"""The widget's front end in headless Chromium, connected to its Python side by a stub of Jupyter's transport."""

import pytest
from playwright.sync_api import expect

import hexp
from hexp.analysis.phrases import measure_phrase
from tests.toys import load_toy_model, score_by_keywords
from tests.views.helpers import create_topic_model

MOUNT_SCRIPT = """async ([script, traits]) => {
  let listener;
  window.kernel = {
    traits,
    isBusy: false,
    queue: [],
    async flush() {
      while (!this.isBusy && this.queue.length) {
        const request = this.queue.shift();
        listener({ ...(await handleRequest(request)), requestId: request.requestId });
      }
    },
  };
  const model = {
    get: (name) => traits[name],
    set: (name, value) => (traits[name] = value),
    save_changes() {},
    on: (event, callback) => (listener = callback),
    send: (request) => kernel.queue.push(JSON.parse(JSON.stringify(request))) && kernel.flush(),
  };
  const widget = await import(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
  window.mountWidget = () => void widget.default.render({ model, el: document.body });
  mountWidget();
}"""
TEXTS = ["not at all good", "a good day", "a bad day", "good food", "good company", "a good book"]


def predict_or_raise(text):
    if text == "not all good":
        raise RuntimeError("the server is down")
    return score_by_keywords(text)


@pytest.fixture(scope="module")
def run():
    return hexp.explain_many(load_toy_model(score_by_keywords), TEXTS, labels=["no", "yes", "no", "yes", "yes", "yes"])


def mount_widget(page, widget):
    page.expose_function("handleRequest", widget.handle_request)
    page.add_style_tag(content=widget._css)
    page.evaluate(MOUNT_SCRIPT, [widget._esm, {"data": widget.data, "saved_state": "{}", "_css": widget._css}])


@pytest.fixture
def page(create_page, run):
    page = create_page()
    mount_widget(page, hexp.browse(run, load_toy_model(predict_or_raise)))
    expect(get_text_area(page)).to_have_value(TEXTS[0])
    return page


def set_kernel_busy(page, is_busy):
    page.evaluate("(isBusy) => { kernel.isBusy = isBusy; kernel.flush(); }", is_busy)


def get_text_area(page):
    return page.get_by_label("Text", exact=True)


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def get_word(page, word):
    return get_button(page.locator(".hexp-knock-out"), word)


def test_explain_again_deletes_knocked_out_words_and_the_original_keeps_them(page, save_screenshot):
    get_word(page, "not").click()
    expect(page.locator(".hexp-result")).to_contain_text("With “not” removed, the prediction is yes.no96% →6%")
    get_button(page, "Explain again").click()
    expect(get_text_area(page)).to_have_value("at all good")
    expect(page.locator(".hexp-panel").first).to_contain_text("Predicted: yes")
    get_button(page, "Original").click()
    expect(get_word(page, "not")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".hexp-result")).to_contain_text("With “not” removed")
    save_screenshot(page, "what-if", full_page=True)


def test_typing_during_an_explanation_is_kept_and_not_interrupted(page):
    get_text_area(page).fill("so bad")
    set_kernel_busy(page, True)
    get_button(page, "Explain again").click()
    get_text_area(page).press_sequentially(" today")
    set_kernel_busy(page, False)
    expect(get_button(page, "Edit 1")).to_be_visible()
    page.keyboard.type("!")
    expect(get_text_area(page)).to_have_value("so bad today!")


@pytest.mark.parametrize("interruption", ["step", "remount"])
def test_drafts_and_knock_outs_survive(page, interruption):
    get_word(page, "not").click()
    get_text_area(page).fill("my draft")
    if interruption == "step":
        get_button(page, "Next").click()
        expect(get_text_area(page)).to_have_value(TEXTS[1])
        get_button(page, "Previous").click()
    else:
        page.evaluate("mountWidget()")
    expect(get_text_area(page)).to_have_value("my draft")
    expect(get_word(page, "not")).to_have_attribute("aria-pressed", "true")


def test_model_error_replaces_the_probabilities_beside_the_words(page):
    result = page.locator(".hexp-result")
    get_word(page, "all").click()
    expect(result).to_contain_text("%")
    get_word(page, "at").click()
    get_word(page, "all").click()
    expect(result.get_by_role("alert")).to_contain_text("the server is down")
    expect(result).not_to_contain_text("%")


def test_busy_kernel_is_reported_in_place_of_stale_results(page):
    result = page.locator(".hexp-result")
    get_word(page, "not").click()
    expect(result).to_contain_text("%")
    set_kernel_busy(page, True)
    get_word(page, "good").click()
    expect(result).to_have_text("Waiting for the kernel. It may be busy or disconnected.")
    get_button(page, "Next").click()
    expect(page.locator(".hexp-panels")).to_have_text("Waiting for the kernel. It may be busy or disconnected.")
    expect(get_text_area(page)).to_be_hidden()
    set_kernel_busy(page, False)
    expect(get_text_area(page)).to_have_value(TEXTS[1])
    expect(page.get_by_role("alert")).to_have_count(0)


def test_measure_button_shows_the_result_of_measure_phrase(page, run, save_screenshot):
    get_button(page, "Measure good").click()
    expected = measure_phrase(load_toy_model(score_by_keywords), TEXTS, "good", labels=[item.gold for item in run])
    expect(page.locator(".hexp-measurement pre")).to_have_text(expected.summary())
    save_screenshot(page, "measure")


def test_panel_beside_follows_the_class_of_an_edit(create_page):
    models = [create_topic_model(name="old", keywords=("goal", "rain", "vote")), create_topic_model(name="new")]
    page = create_page()
    mount_widget(page, hexp.browse([hexp.explain_many(model, ["rain today"]) for model in models], models[1]))
    expect(page.locator(".hexp-axis")).to_have_text(["log-odds of weather"] * 2)
    page.locator(".hexp-whatif select").select_option("politics")
    page.get_by_role("button", name="Explain again").click()
    expect(page.locator(".hexp-axis")).to_have_text(["log-odds of politics"] * 2)

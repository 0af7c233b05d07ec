// "What if", the part that needs the model: knocking out words, and explaining an edited text.
//
// Each text has a workspace, `{ currentIndex, versions }`, which is plain data so that it can be saved. A version is
// the original or an edit: `{ edit, caption, knockedOut, draft, target }`. `edit` indexes the kernel's `Browser.edits`.
import {
  awaitReply,
  createButton,
  createElement,
  createLabel,
  createMutedText,
  createNotice,
  createToolbar,
  formatOutput,
  setChildren,
  setOptions,
} from "./dom.js";
import { createSegments, getSegmentTexts } from "./panel.js";

const MAX_CLASS_ROWS = 8;
const MAX_CAPTION_LENGTH = 140;

function createVersion(edit) {
  return { edit, caption: "", knockedOut: [], draft: null, target: null };
}

export function createWorkspace() {
  return { currentIndex: 0, versions: [createVersion(null)] };
}

function formatVersionCaption(detail) {
  return [...`${detail.headline} · ${getSegmentTexts(detail).join(" ‖ ")}`].slice(0, MAX_CAPTION_LENGTH).join("");
}

function createOutputTable(labels, { before, after }, isRegression) {
  const getPeak = (index) => Math.max(before[index], after[index]);
  const indices = [...labels.keys()].sort((first, second) => getPeak(second) - getPeak(first));
  const createRow = (index) => {
    const meterStyle = `--fill:${isRegression ? 0 : 100 * after[index]}%`;
    return createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, createElement("bdi", {}, labels[index])),
      createElement("td", { class: "hexp-number" }, formatOutput(before[index], isRegression), " →"),
      createElement(
        "td",
        { class: "hexp-number hexp-meter", style: meterStyle },
        formatOutput(after[index], isRegression),
      ),
    );
  };
  return createElement("table", {}, indices.slice(0, MAX_CLASS_ROWS).map(createRow));
}

export class WhatIf {
  #labels;
  #callbacks;
  #session = null;
  #knockOutCount = 0;
  #runTitle = createMutedText();
  #modelNotice = createElement("div");
  #words = createElement("div", { class: "hexp-knock-out" });
  #knockOutResult = createElement("div", { class: "hexp-result", "aria-live": "polite" });
  #explainStatus = createElement("div", { class: "hexp-explain-status", "aria-live": "polite" });
  #versionList = createElement("ul");
  #targetMenu = createElement("select", { onchange: () => this.#updateVersion({ target: this.#targetMenu.value }) });
  // The text areas are never recreated, so a redraw does not interrupt typing.
  #textAreas = ["Text", "Second text"].map((name) =>
    createElement("textarea", {
      dir: "auto",
      rows: 2,
      "aria-label": name,
      oninput: () => this.#updateVersion({ draft: this.#readTexts() }),
    }),
  );

  /**
   * `onSave(session)` is called when a workspace changes, `onEdit({ edit, detail })` when a new edit is to be displayed, and
   * `onSwitch()` when the user selects another version.
   */
  constructor(labels, { onSave, onEdit, onSwitch }) {
    this.#labels = labels;
    this.#callbacks = { onSave, onEdit, onSwitch };
    this.element = createElement(
      "section",
      { class: "hexp-panel hexp-whatif", hidden: true },
      createElement("b", {}, "What if"),
      " ",
      this.#runTitle,
      this.#modelNotice,
      createElement("div", {}, createMutedText("Click words to knock them out, or edit the text.")),
      this.#words,
      this.#knockOutResult,
      this.#textAreas,
      createToolbar(
        createLabel("Explain", this.#targetMenu),
        createButton("Explain again", () => this.#explainAgain()),
        createMutedText("Knocked-out words are deleted first."),
      ),
      this.#explainStatus,
      this.#versionList,
    );
  }

  /** Show `session`: `{ name, run, workspace, detail, sendRequest }`. Null hides the element. */
  render(session) {
    const isOtherText = session?.name !== this.#session?.name;
    this.#session = session;
    this.element.hidden = !session;
    if (!session) return;
    const { run, workspace, detail } = session;
    const version = workspace.versions[workspace.currentIndex];
    session.version = version;
    version.caption = formatVersionCaption(detail);
    const texts = version.draft ?? getSegmentTexts(detail);
    this.#textAreas.forEach((textArea, index) => {
      textArea.hidden = index >= texts.length;
      if (textArea.value !== (texts[index] ?? "")) textArea.value = texts[index] ?? "";
    });
    const targets = [["", "the prediction"], ...this.#labels.map((label) => [label, label])];
    setOptions(this.#targetMenu, targets, version.target ?? (detail.hasFixedTarget ? detail.target : ""));
    setChildren(this.#runTitle, run.title);
    setChildren(this.#modelNotice, run.modelNotice && createNotice(run.modelNotice));
    setChildren(
      this.#words,
      createSegments(detail, (text, position) => this.#createWordButton(text, position)),
    );
    setChildren(
      this.#versionList,
      workspace.versions.length > 1 && workspace.versions.map((_, index) => this.#createVersionItem(index)),
    );
    if (isOtherText) setChildren(this.#explainStatus);
    this.#predictKnockOut();
  }

  #readTexts() {
    return this.#textAreas.filter((textArea) => !textArea.hidden).map((textArea) => textArea.value);
  }

  #updateVersion(changes) {
    Object.assign(this.#session.version, changes);
    this.#callbacks.onSave(this.#session);
  }

  #createWordButton(text, position) {
    const { detail, version } = this.#session;
    const toggleWord = (event) => {
      const otherPositions = version.knockedOut.filter((other) => other !== position);
      const isKnockedOut = otherPositions.length === version.knockedOut.length;
      event.currentTarget.setAttribute("aria-pressed", isKnockedOut);
      this.#updateVersion({ knockedOut: isKnockedOut ? [...otherPositions, position] : otherPositions });
      this.#predictKnockOut();
    };
    const attributes = {
      "aria-pressed": String(version.knockedOut.includes(position)),
      disabled: detail.unseen.includes(position),
    };
    return createButton(text, toggleWord, attributes);
  }

  #createVersionItem(index) {
    const session = this.#session;
    const switchVersion = () => {
      session.workspace.currentIndex = index;
      this.#callbacks.onSave(session);
      this.#callbacks.onSwitch();
    };
    const attributes = { "aria-pressed": String(index === session.workspace.currentIndex) };
    const button = createButton(index === 0 ? "Original" : `Edit ${index}`, switchVersion, attributes);
    return createElement("li", {}, button, " ", createMutedText(session.workspace.versions[index].caption));
  }

  async #predictKnockOut() {
    const { run, version, sendRequest } = this.#session;
    const output = this.#knockOutResult;
    const requestId = ++this.#knockOutCount;
    const isCurrent = () => requestId === this.#knockOutCount;
    setChildren(output, version.knockedOut.length > 0 && createElement("p", {}, createMutedText("Predicting…")));
    if (!version.knockedOut.length) return;
    const pendingReply = sendRequest({ type: "knock-out", edit: version.edit, positions: version.knockedOut });
    const reply = await awaitReply(pendingReply, output, isCurrent);
    if (!reply || !isCurrent()) return;
    setChildren(
      output,
      !run.modelNotice && reply.modelNotice && createNotice(reply.modelNotice),
      createElement("p", {}, reply.sentence),
      createOutputTable(this.#labels, reply, run.isRegression),
    );
  }

  async #explainAgain() {
    const session = this.#session;
    const { workspace, version } = session;
    const submittedDraft = version.draft;
    const isCurrent = () => this.#session?.name === session.name;
    setChildren(this.#explainStatus, "Explaining…");
    const pendingReply = session.sendRequest({
      type: "explain",
      edit: version.edit,
      segments: this.#readTexts(),
      positions: version.knockedOut,
      target: this.#targetMenu.value || null,
    });
    const reply = await awaitReply(pendingReply, this.#explainStatus, isCurrent);
    if (!reply) return;
    // The submitted draft is now the edit's text. Whatever was typed since stays in the text area.
    const laterDraft = version.draft === submittedDraft ? null : version.draft;
    Object.assign(version, { draft: null, target: null });
    workspace.currentIndex = workspace.versions.push({ ...createVersion(reply.edit), draft: laterDraft }) - 1;
    this.#callbacks.onSave(session);
    if (!isCurrent()) return;
    setChildren(this.#explainStatus);
    this.render({ ...session, detail: reply.detail });
    this.#callbacks.onEdit(reply);
  }
}

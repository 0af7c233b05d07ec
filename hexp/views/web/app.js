// The browser: an overview that filters a list, and the explanations of the selected text.
//
// The widget and the report differ only in their `host`: `{ sendRequest, saveState, styleSheet }`.
// `browser_data.BrowserData` defines the data.
import {
  awaitReply,
  createButton,
  createElement,
  createLabel,
  createMutedText,
  createNotice,
  createToolbar,
  formatInteger,
  setChildren,
  setOptions,
} from "./dom.js";
import { FILTER_NAMES, findMatchingRows, getFilterOptions } from "./filters.js";
import { createRowCaption, createRowContent, TextList } from "./list.js";
import { Overview } from "./overview.js";
import { Panel } from "./panel.js";
import { savePicture } from "./picture.js";
import { createWorkspace, WhatIf } from "./whatif.js";

const VIEWS = ["tree", "levels", "reasons"];
const NO_RUN = "none";
const EMPTY_FILTERS = Object.fromEntries(FILTER_NAMES.map((name) => [name, ""]));
// Every value is a string, so that the state fits in a URL. An empty string selects the default.
const DEFAULT_STATE = { ...EMPTY_FILTERS, run: "", beside: "", text: "", view: "", level: "", groups: "" };
const MENU_LABELS = {
  run: "Show",
  beside: "Beside",
  predicted: "Predicted",
  gold: "Gold",
  outcome: "Outcome",
  change: "Change",
  confidence: "Confidence",
  order: "Order",
  view: "View",
};

/**
 * Keep the browser's keys from the notebook, in which `x` cuts the cell. JupyterLab's shortcuts match the focused
 * element itself, so that element needs the attribute: one on an ancestor is not enough.
 */
function isolateKeyboard(root) {
  root.tabIndex = -1;
  root.addEventListener("focusin", (event) => event.target.setAttribute("data-lm-suppress-shortcuts", "true"));
  root.addEventListener("keydown", (event) => event.stopPropagation());
}

export class App {
  #data;
  #host;
  #state = DEFAULT_STATE;
  #workspaces = {};
  #matches = [];
  #omittedCount = 0;
  #loadCount = 0;
  #panelViews = [];
  /** For the shown run and the one beside it: `{ run, row, detail }`. `row` and `detail` may be missing. */
  #entries = [];

  #menus = {};
  #searchBox = createElement("input", {
    type: "search",
    placeholder: "words or an id",
    oninput: () => this.#setState({ search: this.#searchBox.value, text: "" }),
  });
  #levelSlider = createElement("input", {
    type: "range",
    min: 0,
    oninput: () => this.#setView({ level: this.#levelSlider.value }),
  });
  #levelNumber = createElement("span", { class: "hexp-level-number" });
  #groupsCheckbox = createElement("input", {
    type: "checkbox",
    onchange: () => this.#setView({ groups: this.#groupsCheckbox.checked ? "all" : "" }),
  });
  #saveButton = createButton("Save picture", () => this.#savePicture());
  #saveNotice = createElement("div");
  #panels = createElement("div", { class: "hexp-panels" });
  #list = new TextList((index) => this.#select(index));
  #overview;
  #whatIf;
  #results;

  constructor(parent, data, host) {
    this.#data = data;
    this.#host = host;
    this.#overview = new Overview({
      onFilter: (filters) => this.#applyShortcut(filters),
      measureDriver: (driver) => host.sendRequest({ type: "measure", run: this.#runIndex, driver }),
      isOpen: data.runs[data.initialRun].defaultView !== "tree",
    });
    this.#whatIf = new WhatIf(data.labels, {
      onSave: ({ name, workspace }) => {
        this.#workspaces[name] = workspace;
        this.#saveState();
      },
      onEdit: ({ edit, detail }) => {
        this.#entries[0].request.edit = edit;
        this.#entries[0].detail = detail;
        // The edit may explain another class, which the panel beside it must follow.
        if (this.#besideRun) this.#loadSelection();
        else this.#renderPanels();
      },
      onSwitch: () => this.#loadSelection(),
    });
    setChildren(parent, this.#createLayout());
  }

  /** Display a state that `host.saveState` received. Unknown or invalid values become defaults. */
  restore({ state = {}, workspaces = {} }) {
    this.#workspaces = workspaces;
    this.#setState(Object.fromEntries(Object.keys(DEFAULT_STATE).map((name) => [name, state[name] ?? ""])));
  }

  get #runIndex() {
    return Number(this.#menus.run.value);
  }

  get #run() {
    return this.#data.runs[this.#runIndex];
  }

  get #besideRun() {
    return this.#data.runs[this.#menus.beside.value];
  }

  /** By row key, how the shown run's predictions differ from those beside it. Null if the model is the same. */
  get #changes() {
    return this.#run.changes[this.#menus.beside.value] ?? null;
  }

  get #selectedIndex() {
    return Math.max(
      0,
      this.#matches.findIndex((index) => String(this.#run.rows[index].key) === this.#state.text),
    );
  }

  /** Return the active driver's `positions` and character `spans` in one row of the shown run. */
  #getDriverOccurrence(rowIndex) {
    const driver = this.#run.drivers[this.#state.driver];
    const index = driver?.rows.indexOf(rowIndex);
    return { positions: driver?.positions[index], spans: driver?.spans[index] };
  }

  #createLayout() {
    const createMenu = (name, onChange = (value) => this.#setState({ [name]: value })) => {
      this.#menus[name] = createElement("select", { onchange: (event) => onChange(event.target.value) });
      return createLabel(MENU_LABELS[name], this.#menus[name]);
    };
    const runToolbar = createToolbar(
      createMenu("run", (run) => this.#setState({ run, driver: "" })),
      createMenu("beside"),
    );
    runToolbar.hidden = this.#data.runs.length < 2;
    const filterToolbar = createToolbar(
      createLabel("Search", this.#searchBox),
      ["predicted", "gold", "outcome", "change", "confidence"].map((name) => createMenu(name)),
      createMenu("order", (order) => this.#setState({ order, text: "" })),
      createButton("Clear", () => this.#setState(EMPTY_FILTERS)),
    );
    const levelLabel = createLabel("Level", this.#levelSlider);
    levelLabel.append(this.#levelNumber);
    const viewToolbar = createToolbar(
      createMenu("view", (view) => this.#setView({ view })),
      levelLabel,
      createLabel("All groups", this.#groupsCheckbox),
      this.#saveButton,
    );
    const detailColumn = createElement(
      "div",
      {},
      viewToolbar,
      this.#saveNotice,
      this.#createWidthSensor(),
      this.#panels,
      this.#whatIf.element,
    );
    this.#results = createElement("div", { class: "hexp-results" }, this.#list.element, detailColumn);
    // The classes stop a notebook from typesetting dollar signs as mathematics.
    const root = createElement("div", { class: "hexp mathjax_ignore tex2jax_ignore" });
    root.append(runToolbar, this.#overview.element, filterToolbar, this.#results);
    isolateKeyboard(root);
    return root;
  }

  /** Return an empty element that rewraps the trees when its width changes. Its height never does, unlike theirs. */
  #createWidthSensor() {
    const sensor = createElement("div");
    const rewrapTrees = () => this.#panelViews.forEach((panel) => panel.render?.());
    new ResizeObserver(() => requestAnimationFrame(rewrapTrees)).observe(sensor);
    return sensor;
  }

  #saveState() {
    this.#host.saveState({ state: this.#state, workspaces: this.#workspaces });
  }

  /** Apply the filters of an overview button, and bring their result into view. */
  #applyShortcut(filters) {
    this.#setState({ ...EMPTY_FILTERS, ...filters, text: "" });
    this.#list.element.scrollIntoView({ block: "nearest" });
  }

  #setState(changes) {
    this.#state = { ...this.#state, ...changes };
    this.#renderMenus();
    const matches = findMatchingRows(this.#run, this.#state, this.#changes);
    this.#matches = matches.filter((index) => this.#run.rows[index].segments);
    this.#omittedCount = matches.length - this.#matches.length;
    this.#overview.render({ run: this.#run, besideRun: this.#besideRun, changes: this.#changes, filters: this.#state });
    this.#select(this.#selectedIndex);
  }

  #setView(changes) {
    this.#state = { ...this.#state, ...changes };
    this.#saveState();
    this.#renderPanels();
  }

  /** Fill the menus from the state, and drop from the state any filter that they do not offer. */
  #renderMenus() {
    const state = this.#state;
    const menus = this.#menus;
    const runOptions = this.#data.runs.map((run, index) => [index, run.title]);
    setOptions(menus.run, runOptions, state.run || this.#data.initialRun);
    const otherRunOptions = runOptions.filter(([index]) => index !== this.#runIndex);
    setOptions(menus.beside, [...otherRunOptions, [NO_RUN, "nothing"]], state.beside);
    setOptions(
      menus.view,
      VIEWS.map((view) => [view, view]),
      VIEWS.includes(state.view) ? state.view : this.#run.defaultView,
    );
    for (const [name, values] of Object.entries(getFilterOptions(this.#run, this.#changes))) {
      const defaultOption = ["", name === "order" ? "as given" : "any"];
      setOptions(menus[name], [defaultOption, ...values.map((value) => [value, value])], state[name]);
      menus[name].parentElement.hidden = values.length === 0;
      state[name] = menus[name].value;
    }
    if (!this.#run.drivers.some((_, index) => String(index) === state.driver)) state.driver = "";
    if (this.#searchBox.value !== state.search) this.#searchBox.value = state.search;
  }

  #select(requestedIndex) {
    const run = this.#run;
    const selectedIndex = Math.max(0, Math.min(requestedIndex, this.#matches.length - 1));
    this.#state.text = String(run.rows[this.#matches[selectedIndex]]?.key ?? "");
    this.#saveState();
    const createContent = (rowIndex) =>
      createRowContent(run, run.rows[rowIndex], {
        driverSpans: this.#getDriverOccurrence(rowIndex).spans,
        change: this.#changes?.[run.rows[rowIndex].key],
      });
    this.#list.render({
      items: this.#matches,
      selectedIndex,
      createContent,
      status: this.#describeMatches(selectedIndex),
    });
    this.#loadSelection();
  }

  #describeMatches(selectedIndex) {
    const count = this.#matches.length;
    const driver = this.#run.drivers[this.#state.driver];
    const total = formatInteger(count + this.#omittedCount);
    const unsearchedCount = this.#state.search.trim() ? this.#run.rows.filter((row) => !row.segments).length : 0;
    return [
      count ? `${formatInteger(selectedIndex + 1)} of ${formatInteger(count)}` : "No text matches",
      driver && [" with ", createElement("bdi", { class: "hexp-driver" }, driver.label)],
      this.#omittedCount > 0 && ` (${total} match, and this page omits ${formatInteger(this.#omittedCount)})`,
      unsearchedCount > 0 && ` (${formatInteger(unsearchedCount)} omitted texts were not searched)`,
    ];
  }

  /** Fetch and display the explanations of the selected text. */
  async #loadSelection() {
    const loadId = ++this.#loadCount;
    const isCurrent = () => loadId === this.#loadCount;
    const run = this.#run;
    const address = { run: this.#runIndex, row: this.#matches[this.#selectedIndex] };
    const row = run.rows[address.row];
    const name = `${address.run}/${address.row}`;
    const workspace = this.#workspaces[name] ?? createWorkspace();
    const { edit } = workspace.versions[workspace.currentIndex];

    const target = edit === null ? run.drivers[this.#state.driver]?.target : undefined;
    const entries = row ? [{ run, row, request: { ...address, edit, target } }] : [];
    if (row && this.#besideRun) {
      const besideIndex = this.#besideRun.rows.findIndex((other) => other.key === row.key);
      const request = { run: Number(this.#menus.beside.value), row: besideIndex };
      entries.push({ run: this.#besideRun, row: this.#besideRun.rows[besideIndex], request });
    }
    this.#results.setAttribute("aria-busy", "true");
    this.#saveButton.disabled = true;
    const loaded = await awaitReply(this.#fetchDetails(entries), this.#panels, isCurrent);
    if (!isCurrent()) return;
    this.#results.removeAttribute("aria-busy");
    this.#entries = loaded ?? [];
    if (loaded) this.#renderPanels();
    const detail = this.#entries[0]?.detail;
    const sendRequest = (request) => this.#host.sendRequest({ ...request, ...address });
    this.#whatIf.render(this.#data.labels && detail ? { name, run, workspace, detail, sendRequest } : null);
  }

  /**
   * Resolve to `entries` with the `detail` of each explained row, or to the first reply that is an error. The second
   * entry is requested for the class that the first one explains.
   */
  async #fetchDetails(entries) {
    const loaded = [];
    for (const entry of entries) {
      const request = { type: "detail", target: loaded[0]?.detail?.target, ...entry.request };
      const reply = entry.row?.target === undefined ? {} : await this.#host.sendRequest(request);
      if (reply.error) return reply;
      loaded.push({ ...entry, ...reply });
    }
    return loaded;
  }

  #renderPanels() {
    const view = this.#menus.view.value;
    const details = this.#entries.map((entry) => entry.detail).filter(Boolean);
    const maxLevel = Math.max(0, ...details.map((detail) => detail.levels.length - 1));
    const level = Math.max(0, Math.min(Number.parseInt(this.#state.level) || 0, maxLevel));
    Object.assign(this.#levelSlider, { max: maxLevel, value: level });
    setChildren(this.#levelNumber, `${level} of ${maxLevel}`);
    this.#levelSlider.parentElement.hidden = view !== "levels";
    this.#groupsCheckbox.checked = this.#state.groups === "all";
    this.#groupsCheckbox.parentElement.hidden = view !== "tree" || !details.some((detail) => detail.fullTree);
    this.#saveButton.disabled = details.length === 0;
    this.#results.classList.toggle("hexp-stacked", view === "tree" || Boolean(this.#besideRun));

    const options = { view, level, showsAllGroups: this.#groupsCheckbox.checked };
    const inRunOrder = this.#entries.toSorted((first, second) => first.request.run - second.request.run);
    const panels = inRunOrder.map((entry) => this.#createPanel(entry, options));
    // The trees are empty until they are rendered. Holding the height meanwhile keeps the page from scrolling.
    this.#panels.style.minHeight = `${this.#panels.offsetHeight}px`;
    setChildren(
      this.#panels,
      panels.map((panel) => panel.element),
      this.#createTargetNote(details),
    );
    for (const panel of panels) panel.render?.();
    this.#panels.style.minHeight = "";
    this.#panelViews = panels;
    this.#list.revealSelection();
  }

  #createPanel(entry, options) {
    const [shownEntry] = this.#entries;
    const { run, row, detail, request } = entry;
    const title = this.#entries.length > 1 && run.title;
    if (detail) {
      return new Panel(detail, {
        ...options,
        title,
        driverPositions:
          entry === shownEntry && request.edit === null ? this.#getDriverOccurrence(request.row).positions : [],
        hasOtherTarget: Boolean(shownEntry.detail) && detail.target !== shownEntry.detail.target,
      });
    }
    const element = createElement(
      "section",
      { class: "hexp-panel" },
      title && createElement("div", { class: "hexp-run-name" }, title),
      row && createElement("div", {}, createRowCaption(run, row)),
      createMutedText(row ? "This run explained only its errors." : "This run does not have this text."),
    );
    return { element };
  }

  #createTargetNote([shown, beside]) {
    if (!beside || shown.target === beside.target) return null;
    const remedy = this.#data.labels ? `choose ${beside.target} under What if and explain again, or ` : "";
    const text = `The panels explain different classes, so their colours differ. To compare one class, ${remedy}make both runs with target="gold".`;
    return createElement("p", { class: "hexp-target-note" }, createMutedText(text));
  }

  async #savePicture() {
    const [{ row }] = this.#entries;
    const view = this.#menus.view.value;
    const editIndex = this.#workspaces[`${this.#runIndex}/${this.#matches[this.#selectedIndex]}`]?.currentIndex;
    const nameParts = [
      ...this.#entries.map((entry) => entry.run.name),
      row.id ?? `text-${row.key}`,
      editIndex ? `edit-${editIndex}` : null,
      view === "levels" ? `level-${this.#levelSlider.value}` : view,
      view === "tree" && this.#groupsCheckbox.checked ? "all-groups" : null,
    ];
    setChildren(this.#saveNotice);
    try {
      await savePicture(
        this.#panels,
        this.#host.styleSheet,
        `${nameParts.filter((part) => part !== null).join("-")}.png`,
      );
    } catch (error) {
      setChildren(this.#saveNotice, createNotice(`This browser could not save the picture: ${error.message}`));
    }
  }
}

// One explanation in one of three views: its tree, one level of it, or its reasons.
// `browser_data.Detail` defines the data.
import { applyIntensity, createElement, createLegend, createMutedText } from "./dom.js";
import { SEGMENT_NAMES, TreeView } from "./tree.js";

const MAX_LEVEL_BARS = 8;
const MAX_PHRASE_LENGTH = 60;

export function getSegmentTexts(detail) {
  return detail.segments.map((pieces) => pieces.map(([text]) => text).join(""));
}

/** Draw each segment as typed. `createWord` maps a word's text and position to a node. */
export function createSegments(detail, createWord) {
  return detail.segments.map((pieces, index) => [
    detail.segments.length > 1 && createElement("div", {}, createMutedText(SEGMENT_NAMES[index])),
    createElement(
      "p",
      { dir: "auto", class: "hexp-text" },
      pieces.map(([text, position]) => (position === null ? text : createWord(text, position))),
    ),
  ]);
}

/** Resolves a detail's node ids to words. */
class DetailModel {
  constructor(detail) {
    this.detail = detail;
    this.words = detail.segments.flat().flatMap(([text, position]) => (position === null ? [] : [text]));
    this.positionsById = this.words.map((_, position) => new Set([position]));
    for (const memberIds of detail.groupMembers) {
      const positions = memberIds.flatMap((id) => [...this.positionsById[id]]);
      this.positionsById.push(new Set(positions.sort((first, second) => first - second)));
    }
  }

  /** Return the words of `node` as a set in ascending order. */
  getPositions(node) {
    return this.positionsById[node.id];
  }

  formatPhrase(node) {
    const positions = this.getPositions(node);
    let phrase = "";
    for (const position of positions) {
      if (phrase.length > MAX_PHRASE_LENGTH) break;
      if (phrase) phrase += positions.has(position - 1) ? " " : " … ";
      phrase += this.words[position];
    }
    const characters = [...phrase];
    return characters.length > MAX_PHRASE_LENGTH ? `${characters.slice(0, MAX_PHRASE_LENGTH).join("")}…` : phrase;
  }

  /** Return the partition at `level` as bars, strongest first. A node replaces those that it covers. */
  getLevelBars(level) {
    const nodesByPosition = new Map();
    for (const node of this.detail.levels.slice(0, level + 1).flat()) {
      for (const position of this.getPositions(node)) nodesByPosition.set(position, node);
    }
    const nodes = [...new Set(nodesByPosition.values())];
    nodes.sort((first, second) => Math.abs(second.intensity) - Math.abs(first.intensity));
    return nodes.map((node, rank) => ({
      label: this.formatPhrase(node),
      value: node.score,
      start: 0,
      end: node.intensity,
      number: rank < MAX_LEVEL_BARS ? rank + 1 : undefined,
      positions: [...this.getPositions(node)],
      intensity: node.intensity,
    }));
  }
}

export class Panel {
  #model;
  #driverPositions;
  #treeView = null;

  /** `title` names the run. `hasOtherTarget` selects other colours, so that a colour never stands for two classes. */
  constructor(detail, { title, view, level, showsAllGroups, driverPositions = [], hasOtherTarget }) {
    this.#model = new DetailModel(detail);
    this.#driverPositions = new Set(driverPositions);
    const createContent = {
      tree: () => this.#createTree((showsAllGroups && detail.fullTree) || detail.tree),
      levels: () => this.#createLevel(Math.min(level, detail.levels.length - 1)),
      reasons: () => [this.#createBarChart(detail.bars, detail.scale), createElement("p", {}, detail.notes.join(" "))],
    }[view];
    this.element = createElement(
      "section",
      { class: hasOtherTarget ? "hexp-panel hexp-other-target" : "hexp-panel" },
      title && createElement("div", { class: "hexp-run-name" }, title),
      createElement("b", {}, detail.headline),
      createElement("div", {}, createMutedText(detail.metadata)),
      createLegend(detail.legend),
      createContent(),
    );
  }

  /** Finish what depends on the panel's width. Call it when the element is attached, and when it is resized. */
  render() {
    this.#treeView?.render();
    this.#toggleWordClass("hexp-driver", this.#driverPositions);
  }

  #toggleWordClass(className, positions) {
    for (const word of this.element.querySelectorAll("[data-position]")) {
      word.classList.toggle(className, positions.has(Number(word.dataset.position)));
    }
  }

  #createTree(tree) {
    this.#treeView = new TreeView(tree, this.#model, (positions) =>
      this.#toggleWordClass("hexp-highlighted", positions),
    );
    const omitsText = tree.words.some((cell) => cell.text !== this.#model.words[cell.position]);
    const caption = [this.#model.detail.treeScale, ...tree.notes].join(" · ");
    return [
      createElement("div", {}, createMutedText(caption)),
      omitsText && this.#createText([]),
      this.#treeView.element,
    ];
  }

  #createLevel(level) {
    const bars = this.#model.getLevelBars(level);
    const omission = bars.length > MAX_LEVEL_BARS ? ` · the ${MAX_LEVEL_BARS} strongest of ${bars.length}` : "";
    return this.#createBarChart(bars, `${this.#model.detail.treeScale} at level ${level}${omission}`);
  }

  /** Return the listeners that highlight the words and the row of `bar` while it is pointed at or focused. */
  #getHighlightListeners(bar) {
    const highlight = (activeBar) => {
      this.#toggleWordClass("hexp-highlighted", new Set(activeBar?.positions));
      for (const row of this.element.querySelectorAll("[data-bar]")) {
        row.classList.toggle("hexp-highlighted", Number(row.dataset.bar) === activeBar?.number);
      }
    };
    const enter = () => highlight(bar);
    const leave = () => highlight(null);
    return { onmouseenter: enter, onfocus: enter, onmouseleave: leave, onblur: leave };
  }

  #createText(bars) {
    const barsByPosition = new Map(bars.flatMap((bar) => (bar.positions ?? []).map((position) => [position, bar])));
    const unseen = new Set(this.#model.detail.unseen);
    return createSegments(this.#model.detail, (text, position) => {
      if (unseen.has(position)) return createElement("i", { class: "hexp-muted", title: "unseen by the model" }, text);
      const bar = barsByPosition.get(position);
      if (!bar) return createElement("span", { "data-position": position }, text);
      const endsRun = barsByPosition.get(position + 1) !== bar || position + 1 === this.#model.detail.boundary;
      const number = bar.number && endsRun && createElement("sup", {}, bar.number);
      const word = createElement(
        "span",
        { "data-position": position, ...this.#getHighlightListeners(bar) },
        text,
        number,
      );
      return applyIntensity(word, bar.intensity);
    });
  }

  /** Draw the text coloured by `bars`, above their chart. A bar that has words but no number only colours them. */
  #createBarChart(bars, scale) {
    const chartBars = bars.filter((bar) => bar.number || !bar.positions);
    const edges = [0, ...chartBars.flatMap((bar) => [bar.start, bar.end])];
    const axis = { start: Math.min(...edges), length: Math.max(...edges) - Math.min(...edges) || 1 };
    return [
      this.#createText(bars),
      createElement(
        "div",
        { class: "hexp-chart" },
        chartBars.map((bar) => this.#createBarRow(bar, axis)),
      ),
      createElement("div", { class: "hexp-axis" }, createMutedText(scale)),
    ];
  }

  #createBarRow(bar, axis) {
    const toPercent = (length) => `${(100 * length) / axis.length}%`;
    const extent = `left:${toPercent(Math.min(bar.start, bar.end) - axis.start)};width:${toPercent(Math.abs(bar.end - bar.start))}`;
    const rectangle = createElement("span", { class: "hexp-bar", style: extent });
    if (bar.number) applyIntensity(rectangle, bar.intensity);
    const interaction = bar.number ? { "data-bar": bar.number, tabindex: 0, ...this.#getHighlightListeners(bar) } : {};
    return createElement(
      "div",
      { class: "hexp-bar-row", ...interaction },
      createElement(
        "span",
        {},
        createElement("bdi", {}, bar.label),
        bar.number && createElement("sup", {}, bar.number),
      ),
      createElement("span", { class: "hexp-track", style: `--zero:${toPercent(-axis.start)}` }, rectangle),
      createElement("span", {}, bar.value, " ", createMutedText(bar.note)),
    );
  }
}

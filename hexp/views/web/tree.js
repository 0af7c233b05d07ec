// The hierarchy: rows of groups above the words, wrapped into bands as in tree_plot.py. Lengths are in pixels.
// `view_model.Tree` defines the data.
import { applyIntensity, createButton, createElement, setChildren } from "./dom.js";

const WORD_FONT = "12px system-ui, sans-serif";
const CAPTION_FONT = "10px system-ui, sans-serif";
const LAYER_SCORE_FONT = "600 11px system-ui, sans-serif";
const CELL_PADDING = 7;
const CELL_GAP = 2;
const SEGMENT_GAP = 14;
const ROW_NUMBER_WIDTH = 24;
const LEVEL_NAME_WIDTH = 48;
const FIRST_LETTER_IS_RTL = /^\P{L}*[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}]/u;

export const SEGMENT_NAMES = ["first text", "second text"];

let measuringContext;

function measureText(text, font) {
  measuringContext ??= document.createElement("canvas").getContext("2d");
  measuringContext.font = font;
  return measuringContext.measureText(text).width;
}

function measureCell({ text, node }) {
  const captionWidths = [node?.score ?? "", node?.label ?? ""].map((caption) => measureText(caption, CAPTION_FONT));
  return Math.ceil(Math.max(measureText(text, WORD_FONT), ...captionWidths)) + CELL_PADDING;
}

/** Return the width before the first word, which holds a level's name, or a layer's number and score. */
function measureGutter({ isTopDown, rows }) {
  if (!rows.length) return 0;
  if (isTopDown) return LEVEL_NAME_WIDTH;
  const scoreWidths = rows.map((row) => measureText(row.nodes[0].score, LAYER_SCORE_FONT));
  return ROW_NUMBER_WIDTH + Math.ceil(Math.max(...scoreWidths)) + CELL_PADDING;
}

/** Assign each word cell a `start` and an `end` within [minX, maxX], and return the columns of each band. */
function wrapColumns(cells, { boundary, minX, maxX }) {
  const bands = [];
  for (const cell of cells) {
    const width = Math.min(measureCell(cell), maxX - minX);
    const previous = bands.at(-1)?.at(-1);
    let start = previous ? previous.end + (cell.position === boundary ? SEGMENT_GAP : CELL_GAP) : minX;
    if (!previous || start + width > maxX) {
      bands.push([]);
      start = minX;
    }
    bands.at(-1).push({ ...cell, start, end: start + width });
  }
  return bands;
}

function setExtent(element, start, end) {
  element.style.insetInlineStart = `${start}px`;
  element.style.width = `${end - start}px`;
  return element;
}

function createBlock(className, { start, end }, ...children) {
  return setExtent(createElement("span", { class: className }, children), start, end);
}

function getExtent(columns) {
  return { start: columns[0].start, end: columns.at(-1).end };
}

export class TreeView {
  #tree;
  #model;
  #onSelect;
  #gutterWidth;
  #width = 0;
  #selectedNode = null;

  /** `model` is a `DetailModel`. `onSelect` receives the positions of the clicked group, or none if it is deselected. */
  constructor(tree, model, onSelect) {
    this.#tree = tree;
    this.#model = model;
    this.#onSelect = onSelect;
    this.#gutterWidth = measureGutter(tree);
    const text = tree.words.map((cell) => cell.text).join(" ");
    this.element = createElement("div", { class: "hexp-tree", dir: FIRST_LETTER_IS_RTL.test(text) ? "rtl" : "ltr" });
  }

  /** Draw the bands, unless the element is hidden or has the width for which they were last drawn. */
  render() {
    if ([0, this.#width].includes(this.element.clientWidth)) return;
    this.#width = this.element.clientWidth;
    const bands = wrapColumns(this.#tree.words, {
      boundary: this.#model.detail.boundary,
      minX: this.#gutterWidth,
      maxX: this.#width - CELL_PADDING,
    });
    const bandElements = bands.map((columns) => this.#createBand(columns));
    setChildren(this.element, bandElements);
    this.#renderSelection();
  }

  #createBand(columns) {
    const rows = this.#tree.rows.map((row) => this.#createRow(row, columns));
    const hasStems = this.#tree.isTopDown && this.#tree.hiddenCount === 0;
    const createStem = ({ start, end }) =>
      createBlock("hexp-stem", { start: (start + end) / 2, end: (start + end) / 2 + 1 });
    return createElement(
      "div",
      { class: "hexp-band" },
      createElement(
        "div",
        { class: "hexp-groups" },
        hasStems && columns.filter((column) => column.node).map(createStem),
        rows,
      ),
      this.#createWordRow(columns),
      this.#createSegmentNames(columns),
    );
  }

  #createRow(row, bandColumns) {
    const groups = row.nodes.flatMap((node) => {
      const positions = this.#model.getPositions(node);
      const columns = bandColumns.filter((column) => positions.has(column.position));
      if (!columns.length) return [];
      const ordered = [...positions];
      const slice = {
        columns,
        startsEarlier: ordered[0] < columns[0].position,
        endsLater: ordered.at(-1) > columns.at(-1).position,
      };
      return this.#tree.isTopDown ? this.#createSpan(node, slice) : this.#createLayer(node, slice, row.number);
    });
    if (!groups.length) return null;
    if (!this.#tree.isTopDown) return createElement("div", { class: "hexp-layer-row" }, groups);
    const name = createElement("span", { class: "hexp-row-name" }, `level ${row.number}`);
    return createElement("div", { class: "hexp-span-row" }, name, groups);
  }

  #createGroupButton(node, className, content) {
    const description = [this.#model.formatPhrase(node), node.label, node.score].filter(Boolean).join(", ");
    return createButton(content, () => this.#toggleSelection(node), {
      class: className,
      "data-node": node.id,
      "aria-label": description,
    });
  }

  /** Ju et al.'s layer: a box for each word of the group. A line joins them, and runs on toward other bands. */
  #createLayer(node, { columns, startsEarlier, endsLater }, number) {
    const scoreExtent = { start: ROW_NUMBER_WIDTH, end: this.#gutterWidth - CELL_PADDING };
    const lineStarts = [startsEarlier ? scoreExtent.end + CELL_GAP : null, ...columns.map((column) => column.end)];
    const lineEnds = [...columns.map((column) => column.start), endsLater ? this.#width : null];
    const connectors = lineStarts
      .map((start, index) => ({ start, end: lineEnds[index] }))
      .filter(({ start, end }) => start !== null && end !== null && end - start > CELL_GAP);
    return this.#createGroupButton(node, "hexp-layer", [
      createElement("span", { class: "hexp-row-name" }, number),
      createBlock("hexp-score", scoreExtent, createElement("bdi", { dir: "ltr" }, node.score)),
      connectors.map((extent) => createBlock("hexp-connector", extent)),
      columns.map((column) => applyIntensity(createBlock("hexp-box", column, column.text), node.intensity)),
    ]);
  }

  /** Babiker et al.'s span: one box with its words, above its label and score. An ellipsis stands for other bands. */
  #createSpan(node, { columns, startsEarlier, endsLater }) {
    const { start, end } = getExtent(columns);
    const labelFits =
      node.label && measureText(`${node.label} ${node.score}`, CAPTION_FONT) < end - start - CELL_PADDING;
    const caption = [
      labelFits && `${node.label} `,
      createElement("bdi", { class: "hexp-score", dir: "ltr" }, node.score),
    ];
    const button = this.#createGroupButton(node, "hexp-box hexp-span", [
      startsEarlier && "…",
      columns.map((column) => column.text).join(" "),
      endsLater && "…",
      createElement("span", { class: "hexp-caption" }, caption),
    ]);
    button.classList.toggle("hexp-label-change", Boolean(node.changesLabel));
    return applyIntensity(setExtent(button, start, end), node.intensity);
  }

  #createWordRow(columns) {
    const cells = columns.map((column) => {
      const { node, position, text } = column;
      const box = createElement("span", { class: node ? "hexp-box" : "hexp-muted", "data-position": position }, text);
      if (!node) return createBlock("hexp-word", column, box);
      box.classList.toggle("hexp-block", Boolean(column.isBlock));
      const isFirstOfNode = !this.#model.getPositions(node).has(position - 1);
      const captions = [node.score, node.label].map((caption) =>
        createElement("bdi", { class: "hexp-caption" }, caption),
      );
      return createBlock("hexp-word", column, applyIntensity(box, node.intensity), isFirstOfNode && captions);
    });
    const hasLabels = columns.some((column) => column.node?.label);
    return createElement("div", { class: hasLabels ? "hexp-word-row hexp-has-labels" : "hexp-word-row" }, cells);
  }

  #createSegmentNames(columns) {
    const { boundary } = this.#model.detail;
    if (boundary === null) return null;
    const segments = [
      columns.filter((column) => column.position < boundary),
      columns.filter((column) => column.position >= boundary),
    ];
    const names = segments.map(
      (segment, index) => segment.length > 0 && createBlock("hexp-caption", getExtent(segment), SEGMENT_NAMES[index]),
    );
    return createElement("div", { class: "hexp-segment-row" }, names);
  }

  #toggleSelection(node) {
    this.#selectedNode = this.#selectedNode === node ? null : node;
    this.#renderSelection();
  }

  #renderSelection() {
    const node = this.#selectedNode;
    for (const button of this.element.querySelectorAll("[data-node]")) {
      button.setAttribute("aria-pressed", Number(button.dataset.node) === node?.id);
    }
    this.#onSelect(node ? this.#model.getPositions(node) : new Set());
  }
}

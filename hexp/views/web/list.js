// The paged list of texts, each an excerpt with its reasons highlighted.
import {
  applyIntensity,
  createButton,
  createElement,
  createLegend,
  createMutedText,
  createToolbar,
  formatOutput,
  setChildren,
} from "./dom.js";

const PAGE_SIZE = 12;
const MAX_EXCERPT_LENGTH = 110;
const EXCERPT_END_LENGTH = 45;
const STEPS_BY_KEY = new Map([
  ["ArrowDown", 1],
  ["ArrowUp", -1],
  ["PageDown", PAGE_SIZE],
  ["PageUp", -PAGE_SIZE],
  ["Home", -Infinity],
  ["End", Infinity],
]);

/** Shorten a long stretch to its two ends. Each is cut at a space, if it has one. */
function elideMiddle(characters) {
  if (characters.length <= MAX_EXCERPT_LENGTH) return characters.join("");
  const head = characters.slice(0, EXCERPT_END_LENGTH).join("");
  const tail = characters.slice(-EXCERPT_END_LENGTH).join("");
  return `${head.replace(/(?<=\S)\s+\S*$/, "")} … ${tail.replace(/^\S*\s+(?=\S)/, "")}`;
}

/** Draw one segment. Only unmarked stretches are dropped. `marks` have offsets in code points, as Python counts. */
function createExcerpt(text, marks) {
  const characters = [...text];
  const children = [];
  let cursor = 0;
  for (const { start, end, intensity, isDriver } of marks.toSorted((first, second) => first.start - second.start)) {
    const word = createElement("span", { class: isDriver && "hexp-driver" }, elideMiddle(characters.slice(start, end)));
    if (intensity !== undefined) applyIntensity(word, intensity);
    children.push(elideMiddle(characters.slice(cursor, start)), word);
    cursor = end;
  }
  return createElement("span", { dir: "auto", class: "hexp-excerpt" }, children, elideMiddle(characters.slice(cursor)));
}

/** Return the marks of one segment, from `[segment, start, end, …]` arrays. */
function collectMarks(segment, reasonSpans, driverSpans) {
  const isInSegment = ([spanSegment]) => spanSegment === segment;
  const marksByStart = new Map();
  for (const [, start, end, intensity] of reasonSpans.filter(isInSegment)) {
    marksByStart.set(start, { start, end, intensity });
  }
  for (const [, start, end] of driverSpans.filter(isInSegment)) {
    marksByStart.set(start, { ...marksByStart.get(start), start, end, isDriver: true });
  }
  return [...marksByStart.values()];
}

const joinLabels = (labels) => labels.join(", ") || "no label";

/** Return the id, the prediction and the gold label of `row` as inline content. */
export function createRowCaption(run, row) {
  const prediction = run.isRegression && run.classes.length === 1 ? "score" : joinLabels(row.predicted);
  const hasConfidence = row.confidence !== undefined && !run.isMultiLabel;
  const fields = [
    row.id !== undefined && `id ${row.id}`,
    hasConfidence ? `${prediction} ${formatOutput(row.confidence, run.isRegression)}` : prediction,
    row.target !== undefined && row.target !== joinLabels(row.predicted) && `explaining ${row.target}`,
    row.unseenCount && `${row.unseenCount} ${run.unit}${row.unseenCount > 1 ? "s" : ""} unseen`,
    row.isError === false && "✓",
  ];
  return [
    fields.filter(Boolean).join(" · "),
    row.isError && createElement("b", {}, ` · ✗ gold: ${joinLabels(row.gold)}`),
  ];
}

/** Return the content of one list item. `change` says how the prediction differs from the other run's. */
export function createRowContent(run, row, { driverSpans = [], change }) {
  const badge = change && createElement("b", { class: `hexp-badge hexp-${change}` }, change);
  return [
    createElement("div", {}, badge, createMutedText(createRowCaption(run, row))),
    row.segments.map((text, segment) => createExcerpt(text, collectMarks(segment, row.reasonSpans ?? [], driverSpans))),
  ];
}

export class TextList {
  #selectedIndex = 0;
  #onSelect;
  #status = createElement("span", { role: "status" });
  #listbox = createElement("div", {
    class: "hexp-list",
    role: "listbox",
    "aria-label": "Texts",
    onkeydown: (event) => this.#handleKey(event),
  });

  /** `onSelect` receives the requested index, which may be out of range. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
    const turnPage = (step) => onSelect((Math.floor(this.#selectedIndex / PAGE_SIZE) + step) * PAGE_SIZE);
    const toolbar = createToolbar(
      createButton("«", () => turnPage(-1), { "aria-label": "Previous page", title: "Previous page" }),
      createButton("Previous", () => onSelect(this.#selectedIndex - 1)),
      createButton("Next", () => onSelect(this.#selectedIndex + 1)),
      createButton("»", () => turnPage(1), { "aria-label": "Next page", title: "Next page" }),
      this.#status,
      createLegend({ positive: "toward the explained class", negative: "against it" }),
    );
    this.element = createElement("div", {}, toolbar, this.#listbox);
  }

  /** Draw the page that holds `selectedIndex`. `createContent` maps an element of `items` to its content. */
  render({ items, selectedIndex, createContent, status }) {
    this.#selectedIndex = selectedIndex;
    const hadFocus = this.#listbox.contains(this.#listbox.getRootNode().activeElement);
    const pageStart = Math.floor(selectedIndex / PAGE_SIZE) * PAGE_SIZE;
    const options = items.slice(pageStart, pageStart + PAGE_SIZE).map((item, offset) => {
      const isSelected = pageStart + offset === selectedIndex;
      const attributes = { role: "option", "aria-selected": String(isSelected), tabindex: isSelected ? 0 : -1 };
      return createElement(
        "div",
        { ...attributes, onclick: () => this.#onSelect(pageStart + offset) },
        createContent(item),
      );
    });
    setChildren(this.#listbox, options);
    setChildren(this.#status, status);
    if (hadFocus) options[selectedIndex - pageStart]?.focus({ preventScroll: true });
    this.revealSelection();
  }

  /** Scroll the list, and not the page, until the selected item is visible. */
  revealSelection() {
    const listbox = this.#listbox;
    const option = listbox.querySelector("[aria-selected=true]");
    if (!option) return;
    const minScrollTop = option.offsetTop + option.offsetHeight - listbox.clientHeight;
    listbox.scrollTop = Math.min(option.offsetTop, Math.max(listbox.scrollTop, minScrollTop));
  }

  #handleKey(event) {
    if (!STEPS_BY_KEY.has(event.key)) return;
    event.preventDefault();
    this.#onSelect(this.#selectedIndex + STEPS_BY_KEY.get(event.key));
  }
}

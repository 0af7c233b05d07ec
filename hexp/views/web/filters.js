// Filtering and sorting of a run's rows. `browser_data.Row` defines a row.

const isBetween = (value, low, high) => value !== undefined && value >= low && value < high;

const OUTCOME_PREDICATES = new Map([
  ["wrong", (row) => row.isError === true],
  ["correct", (row) => row.isError === false],
  ["truncated", (row) => row.unseenCount > 0],
]);
const CONFIDENCE_PREDICATES = new Map([
  ["under 70%", (row) => isBetween(row.confidence, -Infinity, 0.7)],
  ["70% to 95%", (row) => isBetween(row.confidence, 0.7, 0.95)],
  ["95% or more", (row) => isBetween(row.confidence, 0.95, Infinity)],
]);
const compareConfidence = (first, second) => (first.confidence ?? 0) - (second.confidence ?? 0);
const COMPARATORS = new Map([
  ["most confident", (first, second) => compareConfidence(second, first)],
  ["least confident", compareConfidence],
  [
    "errors first",
    (first, second) => Boolean(second.isError) - Boolean(first.isError) || compareConfidence(second, first),
  ],
]);
const CHANGES = ["fixed", "broken", "changed"];

const UNSPACED_SCRIPT = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}]/u;
const WORD_CHARACTER = `(?:(?!${UNSPACED_SCRIPT.source})[\\p{L}\\p{N}\\p{M}])`;

export const FILTER_NAMES = ["search", "predicted", "gold", "outcome", "change", "confidence", "order", "driver"];

/** Map each option of the Predicted and Gold menus to a predicate on a row's labels. */
function getLabelPredicates(run) {
  const absences = run.isMultiLabel
    ? run.classes.map((name) => [`not ${name}`, (labels) => !labels.includes(name)])
    : [];
  const presences = run.classes.map((name) => [name, (labels) => labels.includes(name)]);
  return new Map([...presences, ...absences.filter(([option]) => !run.classes.includes(option))]);
}

/** Return the options of each filter menu. `changes` is null unless another model's run is beside this one. */
export function getFilterOptions(run, changes) {
  const labelOptions = [...getLabelPredicates(run).keys()];
  return {
    predicted: labelOptions.length > 1 ? labelOptions : [],
    gold: run.hasGold ? labelOptions : [],
    outcome: [...OUTCOME_PREDICATES.keys()],
    change: changes ? CHANGES : [],
    confidence: run.isRegression ? [] : [...CONFIDENCE_PREDICATES.keys()],
    order: [...COMPARATORS.keys()],
  };
}

function normalizeForSearch(text) {
  return text.normalize("NFKC").replace(/[‘’ʼ]/g, "'").replace(/[“”]/g, '"');
}

/** Match `word` as a whole word. Symbols, and scripts that are written without spaces, need no boundary. */
function compileWordPattern(word) {
  const escaped = word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  const before = new RegExp(`^${WORD_CHARACTER}`, "u").test(word) ? `(?<!${WORD_CHARACTER})` : "";
  const after = new RegExp(`${WORD_CHARACTER}$`, "u").test(word) ? `(?!${WORD_CHARACTER})` : "";
  return new RegExp(before + escaped + after, "iu");
}

function hasId(row, query) {
  return row.id === query;
}

function createSearchPredicate(query) {
  const patterns = normalizeForSearch(query).split(/\s+/).map(compileWordPattern);
  return (row) => {
    row.searchText ??= normalizeForSearch(row.segments?.join(" ") ?? "");
    return hasId(row, query) || patterns.every((pattern) => pattern.test(row.searchText));
  };
}

/** Return the indices of the rows that pass `filters`, in display order. A row whose id is the query comes first. */
export function findMatchingRows(run, filters, changes) {
  const query = filters.search.trim();
  const labelPredicates = getLabelPredicates(run);
  const predicates = [
    filters.predicted && ((row) => labelPredicates.get(filters.predicted)(row.predicted)),
    filters.gold && ((row) => row.gold !== undefined && labelPredicates.get(filters.gold)(row.gold)),
    filters.change && ((row) => changes[row.key] === filters.change),
    OUTCOME_PREDICATES.get(filters.outcome),
    CONFIDENCE_PREDICATES.get(filters.confidence),
    query && createSearchPredicate(query),
  ].filter(Boolean);
  const candidates = filters.driver ? run.drivers[filters.driver].rows : [...run.rows.keys()];
  const matches = candidates.filter((index) => predicates.every((predicate) => predicate(run.rows[index])));
  const compareRows = COMPARATORS.get(filters.order) ?? (() => 0);
  return matches.sort((firstIndex, secondIndex) => {
    const [first, second] = [run.rows[firstIndex], run.rows[secondIndex]];
    return hasId(second, query) - hasId(first, query) || compareRows(first, second);
  });
}

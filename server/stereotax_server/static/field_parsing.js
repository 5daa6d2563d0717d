// Parses the text of an edit's fields into parts of a spec, and formats it.

const POSITION_KEYWORDS = ["all", "prompt", "last", "generated"];

export const range = (start, stop) => Array.from({ length: stop - start }, (_, i) => start + i);
const splitItems = (text) =>
  text.replace(/,\s*$/, "").split(",").map((item) => item.trim().toLowerCase());
const isConsecutive = (list) => list.length > 2 && list.every((value, i) => value === list[0] + i);

function parseRange(item, count, keywords) {
  const [, first, last = first] = item.match(/^(\d+)(?:\s*[-–]\s*(\d+))?$/) ?? [];
  if (!first || +first > +last) {
    throw new Error(`"${item}" is not a number, a range such as 2-5, or ${keywords.join(", ")}`);
  }
  if (+last >= count) throw new Error(`${last} is out of range; use 0 to ${count - 1}`);
  return range(+first, +last + 1);
}

/** "2-4, 7" or "all", as ascending numbers below `count`. */
export function parseIndices(text, count) {
  const values = splitItems(text).flatMap((item) =>
    item === "all" ? range(0, count) : parseRange(item, count, ["all"]));
  return [...new Set(values)].sort((a, b) => a - b);
}

/** Parses numbers, ranges and keywords into a list of numbers and keywords. */
export const parsePositions = (text, count) =>
  splitItems(text).flatMap((item) =>
    POSITION_KEYWORDS.includes(item) ? item : parseRange(item, count, POSITION_KEYWORDS));

/** The indices of the prompt's tokens that `values` selects. */
export function resolvePromptPositions(values, count) {
  const keywordPositions =
    { all: range(0, count), prompt: range(0, count), last: count - 1, generated: [] };
  return [...new Set(values.flatMap((item) => keywordPositions[item] ?? item))];
}

/** The shortest selector that is equivalent to `list`. */
export function toSelector(list) {
  if (isConsecutive(list)) return { start: list[0], stop: list.at(-1) + 1 };
  return list.length === 1 ? list[0] : list;
}

/** Ascending numbers as "2-4, 7". */
export function formatRanges(list) {
  const rangeStarts = list.filter((value, i) => list[i - 1] !== value - 1);
  const rangeEnds = list.filter((value, i) => list[i + 1] !== value + 1);
  return rangeStarts.map((first, i) =>
    (first === rangeEnds[i] ? first : `${first}-${rangeEnds[i]}`)).join(", ");
}

/** A new word, exact text in double quotes, or #id. */
export function parseToken(input) {
  const text = input.trim();
  if (/^#\d+$/.test(text)) return Number(text.slice(1));
  if (!/^".+"$/.test(text)) return text;
  try {
    return { exact: JSON.parse(text) };
  } catch {
    throw new Error('inside quotes, write a quote as \\" and a backslash as \\\\');
  }
}

/** The field text that `parseToken` reads as the token of a lens row. */
export function formatTokenInput(row) {
  if (/^ [A-Za-z]+$/.test(row.token)) return row.token.slice(1);
  return /^[!-~]+$/.test(row.token) ? JSON.stringify(row.token) : `#${row.token_id}`;
}

export function parseNumber(text) {
  const value = Number(text.replace("−", "-"));
  if (!Number.isFinite(value)) throw new Error(`"${text}" is not a number such as 0.5`);
  return value;
}

// Formats tokens, user text, numbers and times for display.

import { h } from "./dom.js";

const SYMBOLS = { " ": "␣", "\n": "↵", "\t": "⇥" };
// Every blank or unprintable character, except a lone space between two others.
const INVISIBLE = /((?<!\S) | (?!\S)|(?! )[\p{C}\p{Z}])/u;

const toSymbol = (character) =>
  SYMBOLS[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;

/** Shows invisible characters as symbols, and isolates the text's bidirectional formatting. */
export function renderText(text) {
  const parts = text.split(INVISIBLE).map((part, i) => (i % 2 ? h("i", {}, toSymbol(part)) : part));
  return h("bdi", { class: "text" }, text ? parts.filter(Boolean) : h("i", {}, "∅"));
}

export const formatCount = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export function formatProbability(logprob) {
  const percentage = 100 * Math.exp(logprob);
  return percentage < 0.05 ? "<0.1%" : percentage > 99.95 ? ">99.9%" : `${percentage.toFixed(1)}%`;
}

export const formatSignificant = (value, digits) => `${Number(Number(value).toPrecision(digits))}`;

export const formatTime = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export function formatDuration(seconds) {
  if (seconds < 90) return `${formatSignificant(seconds, 2)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${formatSignificant(seconds / 3600, 2)} h`;
}

// The model's prediction after the prompt: its next tokens, and its greedy continuation.

import { h } from "./dom.js";
import { formatProbability, renderText } from "./format.js";

export function renderPinButton(row, pins, togglePin) {
  const isPinned = pins.some((pin) => pin.token_id === row.token_id);
  return h("button", {
    class: "token",
    title: isPinned ? "Unpin" : "Pin",
    "aria-pressed": `${isPinned}`,
    onclick: () => togglePin(row),
  }, renderText(row.token));
}

export function renderProbabilityBar(logprob) {
  const element = h("span", { class: "bar" });
  element.style.setProperty("--fraction", Math.exp(logprob));
  return element;
}

export function renderPrediction({ generated, next }, pins, togglePin, chart) {
  return h("div", { class: "prediction" },
    h("p", { class: "generated" },
      h("span", { class: "muted" }, "Continues "),
      generated ? renderText(generated.text) : "no further: the context is full",
      generated?.finish === "eos" && h("span", { class: "muted" }, " (end)")),
    h("table", { class: "tokens next", "aria-label": "Next tokens" }, next.map((row) =>
      h("tr", {},
        h("td", { class: "muted" }, row.rank),
        h("td", {}, renderPinButton(row, pins, togglePin)),
        h("td", {}, renderProbabilityBar(row.logprob)),
        h("td", { title: `log-probability ${row.logprob}` }, formatProbability(row.logprob))))),
    chart,
  );
}

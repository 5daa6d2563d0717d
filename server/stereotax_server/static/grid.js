// The layer × position grid, its tooltip, and selection by pointer and keyboard.

import { $, h, setChildren } from "./dom.js";
import { formatProbability, renderText } from "./format.js";
import { renderProbabilityBar } from "./prediction.js";
import { findTokenRow } from "./rank_chart.js";

const ARROW_KEY_OFFSETS =
  { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const GAP = 6; // between a cell and its tooltip, in pixels

const toNumberOrNull = (text) => (text === undefined ? null : Number(text));
const getCoordinates = ({ dataset }) => (
  { layer: toNumberOrNull(dataset.layer), position: toNumberOrNull(dataset.position) }
);

export function markSelection(root, layers, positions) {
  for (const cell of root.querySelectorAll(".grid [tabindex]")) {
    const { layer, position } = getCoordinates(cell);
    const isInside = (layers?.includes(layer) ?? true) && (positions?.includes(position) ?? true);
    cell.ariaSelected = `${Boolean(layers || positions) && isInside}`;
  }
}

export function syncScrolling(grids, left) {
  for (const element of grids) {
    element.scrollLeft = left;
    element.onscroll = () => {
      if (element.scrollLeft === left) return; // setting it again would interrupt a smooth scroll
      left = element.scrollLeft;
      grids.filter((other) => other !== element).forEach((other) => (other.scrollLeft = left));
    };
  }
}

function renderCell(readout, paneName, trackedTokenId, layer, position) {
  const getDisplayedRow = (pane) => {
    const rows = pane.at(layer, position);
    return trackedTokenId === null ? rows[0] : findTokenRow(rows, trackedTokenId);
  };
  const [row, cleanRow] = [getDisplayedRow(readout[paneName]), getDisplayedRow(readout.clean)];
  const isEdited = paneName === "edited" && readout.edits.some((edit) =>
    edit.layers.includes(layer) && edit.positions.includes(position));
  const element = h("td", { id: `${paneName}-${layer}-${position}`, tabindex: -1 },
    trackedTokenId === null ? renderText(row.token) : row.rank.toLocaleString("en"));
  Object.assign(element.dataset, { layer, position });
  element.classList.toggle("changed",
    row.token_id !== cleanRow.token_id || row.rank !== cleanRow.rank);
  element.classList.toggle("intervened", isEdited);
  element.style.setProperty("--fraction", trackedTokenId === null
    ? Math.exp(row.logprob)
    : (1 - Math.log(row.rank) / Math.log(readout.model.vocab_size)) ** 2);
  return element;
}

function addGridListeners(table, readout, paneName, onSelect) {
  const getCell = (event) => event.target.closest("[tabindex]");
  const updateTooltip = (event) => {
    const target = event.target.closest("td[tabindex]");
    if (target && !event.buttons) showTooltip(target, readout, paneName, getCoordinates(target));
    else hideTooltip();
  };
  let isDragging = false;
  table.addEventListener("mousedown", (event) => {
    isDragging = event.button === 0 && Boolean(getCell(event));
    if (isDragging) onSelect(getCoordinates(getCell(event)), event.shiftKey);
  });
  table.addEventListener("mouseover", (event) => {
    isDragging &&= event.buttons === 1;
    if (isDragging && getCell(event)) onSelect(getCoordinates(getCell(event)), true);
    updateTooltip(event);
  });
  table.addEventListener("focusin", (event) => {
    table.querySelector("[tabindex='0']").tabIndex = -1;
    event.target.tabIndex = 0;
    updateTooltip(event);
  });
  table.addEventListener("mouseleave", hideTooltip);
  table.addEventListener("focusout", hideTooltip);
  table.addEventListener("keydown", (event) => {
    const { target, key, shiftKey } = event;
    if (key in ARROW_KEY_OFFSETS) {
      const [rowOffset, columnOffset] = ARROW_KEY_OFFSETS[key];
      const next =
        table.rows[target.parentNode.rowIndex + rowOffset]?.cells[target.cellIndex + columnOffset];
      if (next?.hasAttribute("tabindex")) {
        if (shiftKey && target.ariaSelected !== "true") onSelect(getCoordinates(target));
        if (shiftKey) onSelect(getCoordinates(next), true);
        next.focus();
      }
    } else if (key === "Enter" || key === " ") onSelect(getCoordinates(target), shiftKey);
    else if (key === "Escape") {
      onSelect(null);
      hideTooltip();
    } else return;
    event.preventDefault();
  });
}

function renderLegend(paneName, trackedTokenId) {
  const label = trackedTokenId === null ? "more probable" : "better ranked";
  return h("p", { class: "legend muted" },
    h("span", { class: "key" }, label),
    paneName === "edited" && [
      h("span", { class: "key changed" }, "differs from clean"),
      h("span", { class: "key intervened" }, "edited here"),
    ]);
}

/** The last layer is on top, so each token's heading is directly above the model's prediction. */
export function renderGrid(readout, paneName, trackedTokenId, onSelect) {
  const { lens, positions, tokens } = readout;
  const renderHeading = (position) =>
    h("th",
      { id: `${paneName}-at-${position}`, tabindex: -1, "data-position": position, scope: "col" },
      h("small", {}, position), renderText(tokens[position]));
  const table = h("table", { role: "grid", "aria-label": "Lens", "aria-multiselectable": "true" },
    h("thead", {}, h("tr", {}, h("th", {}, "Layer"), positions.map(renderHeading))),
    h("tbody", {}, lens.layers.toReversed().map((layer) =>
      h("tr", {},
        h("th", { id: `${paneName}-${layer}`, tabindex: -1, "data-layer": layer, scope: "row" },
          layer),
        positions.map((position) =>
          renderCell(readout, paneName, trackedTokenId, layer, position))))));
  table.style.setProperty("--columns", positions.length);
  table.rows[1].lastChild.tabIndex = 0;
  addGridListeners(table, readout, paneName, onSelect);
  return [h("div", { class: "grid" }, table), renderLegend(paneName, trackedTokenId)];
}

export function hideTooltip() {
  $("#tooltip").hidden = true;
  $("[aria-describedby=tooltip]")?.removeAttribute("aria-describedby");
}

function showTooltip(cell, readout, paneName, { layer, position }) {
  const tooltip = $("#tooltip");
  hideTooltip();
  setChildren(tooltip,
    h("p", {}, `Layer ${layer}, position ${position} `, renderText(readout.tokens[position])),
    h("table", { class: "tokens" }, readout[paneName].at(layer, position).map((row) =>
      h("tr", { class: row.tracked && "tracked" },
        h("td", { class: "muted" }, row.rank),
        h("td", {}, renderText(row.token)),
        h("td", {}, renderProbabilityBar(row.logprob)),
        h("td", {}, formatProbability(row.logprob))))));
  tooltip.hidden = false;
  cell.setAttribute("aria-describedby", "tooltip");

  const { left, right, top, bottom } = cell.getBoundingClientRect();
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const maxLeft = document.documentElement.clientWidth - width - GAP;
  const sideLeft = [right + GAP, left - width - GAP].find((x) => x >= 0 && x <= maxLeft);
  const maxTop = Math.min(innerHeight, $("#actions").getBoundingClientRect().top) - height - GAP;
  const stackedTop = bottom + GAP <= maxTop ? bottom + GAP : top - height - GAP;
  tooltip.style.left = `${scrollX + (sideLeft ?? Math.max(Math.min(left, maxLeft), 0))}px`;
  tooltip.style.top =
    `${scrollY + (sideLeft === undefined ? stackedTop : Math.min(top, maxTop))}px`;
}

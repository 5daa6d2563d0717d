// Shows a readout: the token strip, the panes, the toolbar, and the actions on a selection.

import { showCodeDialog } from "./code_dialog.js";
import { $, h, renderAlert, renderToggleGroup, setChildren } from "./dom.js";
import { EDIT_KINDS } from "./edits.js";
import { formatRanges, formatTokenInput } from "./field_parsing.js";
import { formatCount, formatSignificant, renderText } from "./format.js";
import { hideTooltip, markSelection, renderGrid, syncScrolling } from "./grid.js";
import { renderPinButton, renderPrediction } from "./prediction.js";
import { renderRankChart } from "./rank_chart.js";
import { WINDOW_SIZE } from "./readout.js";

const HINT = "Click a cell, a token or a layer to edit there. Drag or Shift-click for a range.";

const filterBetween = (list, a, b) =>
  a === null || b === null ? null : list.filter((x) => Math.min(a, b) <= x && x <= Math.max(a, b));

export class ResultsView {
  /** The id of the token whose rank the cells show; if null, they show the top token. */
  #trackedTokenId = null;
  /** Two corners, each a `layer` and a `position` of which one may be null, and their `pane`. */
  #selection = null;
  /** A position to select once the grids have moved to it. */
  #pendingPosition = null;
  #readout = null;
  #callbacks;

  /** `callbacks` has `addEdit`, `togglePin`, `moveWindow` and `retry`. */
  constructor(callbacks) {
    this.#callbacks = callbacks;
    $("#export").onclick = () => showCodeDialog(this.#readout.spec);
  }

  trackToken(tokenId) {
    this.#trackedTokenId = tokenId;
  }

  showLoading() {
    $("#panes").ariaBusy = "true";
    $("#export").disabled = true;
    setChildren($("#progress"), "Running…");
  }

  showMessage(...message) {
    this.#readout = null;
    $("#panes").ariaBusy = "false";
    hideTooltip();
    for (const selector of ["#progress", "#views", "#token-strip", "#actions"]) {
      setChildren($(selector));
    }
    setChildren($("#panes"), h("section", { class: "card notice" }, message));
  }

  showError(message) {
    this.showMessage(renderAlert(message),
      h("button", { onclick: () => this.#callbacks.retry() }, "Try again"));
  }

  showReadout(readout) {
    const getLayoutKey = (each) => JSON.stringify([each?.tokens, each?.positions, each?.lens.id]);
    const isSameLayout = getLayoutKey(readout) === getLayoutKey(this.#readout);
    if (!isSameLayout) this.#selection = null;
    if (!readout.pins.some((pin) => pin.token_id === this.#trackedTokenId)) {
      this.#trackedTokenId = null;
    }
    this.#readout = readout;
    $("#panes").ariaBusy = "false";
    $("#export").disabled = Boolean(readout.editError);
    setChildren($("#progress"));
    renderTokenStrip(readout, this.#callbacks.moveWindow, (position, extend) =>
      this.#selectPosition(position, extend));
    this.#render(isSameLayout);
    if (this.#pendingPosition !== null) this.#selectPosition(this.#pendingPosition);
    this.#pendingPosition = null;
  }

  #selectPosition(position, extend) {
    const heading = $(`#clean-at-${position}`);
    this.#pendingPosition = heading ? null : position;
    if (!heading) return;
    this.#select("clean", { layer: null, position }, extend);
    heading.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  #select(pane, corner, extend) {
    const from = (extend && this.#selection?.from) || corner;
    this.#selection = corner && { from, to: corner, pane };
    this.#renderSelection();
  }

  #render(keepScrollAndFocus) {
    const { pins, edited, editError } = this.#readout;
    const views = pins.map((pin, index) =>
      [pin.token_id, ["Rank of ", h("span", { class: `series-${index}` }, renderText(pin.token))]]);
    if (views.length) views.unshift([null, "Top token"]);
    renderToggleGroup($("#views"), views, this.#trackedTokenId, (tokenId) => {
      this.trackToken(tokenId);
      this.#render(true);
    });
    const scrollLeft = keepScrollAndFocus ? $(".grid").scrollLeft : 0;
    const focusedId = keepScrollAndFocus && document.activeElement.closest(".grid [id]")?.id;
    hideTooltip();
    setChildren($("#panes"),
      this.#renderPane("clean", "Clean"),
      edited && this.#renderPane("edited", "Edited"),
      editError && h("section", { class: "card notice", "aria-label": "Edited" },
        editError.isIncomplete ? editError.message : renderAlert(editError.message)));
    syncScrolling([...document.querySelectorAll(".grid")], scrollLeft);
    if (focusedId) document.getElementById(focusedId)?.focus();
    this.#renderSelection();
  }

  #renderPane(paneName, title) {
    const readout = this.#readout;
    const select = (corner, extend) => this.#select(paneName, corner, extend);
    return h("section", { class: `card pane ${paneName}`, "aria-label": title },
      h("div", { class: "flex-row" },
        h("h2", {}, title),
        paneName === "edited" && h("span", { class: "muted", title: "KL(clean ‖ edited)" },
          `Next token moved by KL ${formatSignificant(readout.edited.kl, 3)} nats`)),
      renderPrediction(readout[paneName], readout.pins, this.#callbacks.togglePin,
        h("figure", { class: "ranks" })),
      renderGrid(readout, paneName, this.#trackedTokenId, select),
    );
  }

  #renderSelection() {
    const readout = this.#readout;
    const { from, to, pane } = this.#selection ?? {};
    const layers = from && filterBetween(readout.lens.layers, from.layer, to.layer);
    const positions = from && filterBetween(readout.positions, from.position, to.position);
    markSelection($("#panes"), layers, positions);
    for (const paneName of ["clean", "edited"].filter((paneName) => readout[paneName])) {
      const position = positions?.at(-1) ?? readout.positions.at(-1);
      setChildren($(`.${paneName} .ranks`),
        readout.pins.length > 0 && renderRankChart(readout, paneName, position));
    }
    if (!layers && !positions) {
      return setChildren($("#actions"), h("span", { class: "muted" }, HINT));
    }

    const rows = layers && positions && (readout[pane] || readout.clean).at(to.layer, to.position);
    const { length } = readout.lens.layers;
    const middleLayers = readout.lens.layers.slice(length / 3, Math.ceil((2 * length) / 3));
    const isLastPosition = positions?.[0] === readout.tokens.length - 1;
    const selection = {
      layers: formatRanges(layers ?? middleLayers),
      positions: isLastPosition ? "last" : positions && formatRanges(positions),
      top: rows && formatTokenInput(rows[0]),
    };
    setChildren($("#actions"),
      h("span", { class: "selection" },
        layers && `Layer${layers.length > 1 ? "s" : ""} ${formatRanges(layers)}`,
        layers && positions && " at ",
        positions && renderText(positions.map((position) => readout.tokens[position]).join(""))),
      Object.entries(EDIT_KINDS).map(([kind, { title, help }]) =>
        h("button", {
          class: "primary",
          title: help,
          onclick: () => this.#callbacks.addEdit(kind, selection),
        }, title)),
      rows && h("span", { class: "pin-buttons" }, h("span", { class: "muted" }, "Pin"),
        rows.slice(0, 5).map((row) =>
          renderPinButton(row, readout.pins, this.#callbacks.togglePin))),
    );
  }
}

/** The whole prompt. `moveWindow` takes the number of tokens after the grids' last column. */
function renderTokenStrip({ tokens, positions }, moveWindow, onSelect) {
  const countTokensAfter = (position) => Math.max(tokens.length - 1 - position, 0);
  const [first, last] = [positions[0], positions.at(-1)];
  const renderButton = (label, disabled, step) =>
    h("button", { disabled, onclick: () => moveWindow(countTokensAfter(last + step)) }, label);
  const chips = tokens.map((token, position) => {
    const isInWindow = positions.includes(position);
    const onclick = ({ shiftKey }) => {
      onSelect(position, shiftKey);
      if (!isInWindow) moveWindow(countTokensAfter(position + WINDOW_SIZE / 2));
    };
    return h("span", { class: !isInWindow && "outside", title: `Position ${position}`, onclick },
      renderText(token));
  });
  setChildren($("#token-strip"),
    h("div", { class: "chips" }, chips),
    tokens.length > WINDOW_SIZE && h("span", { class: "muted" },
      `${first}–${last} of ${formatCount(tokens.length, "token")} `,
      renderButton("Earlier", first === 0, -WINDOW_SIZE), " ",
      renderButton("Later", !countTokensAfter(last), WINDOW_SIZE)));
  $("#token-strip .chips").scrollTop = chips[first].offsetTop;
}

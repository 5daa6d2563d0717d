// The explorer's settings and their controls. Each change runs one experiment.

import { createSignalFactory, requestJson, sleep } from "./api.js";
import { $, h, renderOptions, setChildren } from "./dom.js";
import { createDraft, renderEditForm } from "./edits.js";
import { range } from "./field_parsing.js";
import { renderText } from "./format.js";
import { fetchReadout, lookUpToken } from "./readout.js";
import { ResultsView } from "./results_view.js";

const DEBOUNCE_MILLISECONDS = 300;
const MAX_PINS = 6;
const INITIAL_STATE =
  { text: "The capital of Italy is", chat: false, tokensAfterWindow: 0, pins: [], drafts: [] };

/** Returns a function that refreshes the models and lenses. */
export function initExplorer(user) {
  const storageKey = `explorer ${user.name}`;
  const state = { ...INITIAL_STATE, ...JSON.parse(sessionStorage.getItem(storageKey)) };
  const [nextRunSignal, nextRefreshSignal] = [createSignalFactory(), createSignalFactory()];
  const moveWindow = (tokensAfterWindow) => updateState({ tokensAfterWindow });
  const resultsView = new ResultsView({ addEdit, togglePin, moveWindow, retry: refreshModels });
  let servedModels = [];
  const getSelected = () => servedModels.find(({ model }) => model.name === state.model);

  async function runExperiment(delay = 0) {
    const signal = nextRunSignal();
    if (!getSelected()) return;
    const { model, lenses } = getSelected();
    const lens = lenses.find(({ id }) => id === state.lens);
    resultsView.showLoading();
    try {
      await sleep(delay, signal);
      if (!state.text) return resultsView.showMessage("Type a prompt.");
      const readout = await fetchReadout({ ...state, model, lens }, signal);
      sessionStorage.setItem(storageKey, JSON.stringify(state));
      resultsView.showReadout(readout);
    } catch (error) {
      if (!signal.aborted) resultsView.showError(error.message);
    }
  }

  function updateState(changes) {
    Object.assign(state, changes);
    if (!getSelected()) return;
    const { model, lenses } = getSelected();
    state.chat &&= model.chat;
    if (!lenses.some(({ id }) => id === state.lens)) state.lens = "logit";
    setChildren($("#model"),
      renderOptions(servedModels.map(({ model }) => [model.name, model.name]), state.model));
    setChildren($("#lens"), renderOptions(lenses.map(({ id, label }) => [id, label]), state.lens));
    Object.assign($("#chat"), { checked: state.chat, disabled: !model.chat });
    setChildren($("#pins"), state.pins.map((pin, index) =>
      h("li", { class: `series-${index}` },
        h("button", { type: "button", title: "Unpin", onclick: () => togglePin(pin) },
          renderText(pin.token), " ✕"))));
    setChildren($("#edits"), state.drafts.map((draft, index) =>
      renderEditForm(draft, index, getSelected(), () => runExperiment(DEBOUNCE_MILLISECONDS),
        () => updateState({ drafts: state.drafts.toSpliced(index, 1) }))));
    runExperiment();
  }

  // Token ids, layers and lenses mean something else in another model.
  const selectModel = (model) =>
    updateState({ model, lens: "logit", pins: [], drafts: [], tokensAfterWindow: 0 });

  function addEdit(kind, selection) {
    const draft = createDraft(kind, { ...selection, lens: state.lens, text: state.text });
    updateState({ drafts: [...state.drafts, draft] });
    const form = $("#edits").lastElementChild;
    const emptyFieldSelector =
      "[name=positions]:placeholder-shown, [name=token], [name=target], [name=donor]";
    ($(emptyFieldSelector, form) ?? $("input", form)).focus();
  }

  function togglePin({ token, token_id }) {
    const otherPins = state.pins.filter((pin) => pin.token_id !== token_id);
    const isFull = otherPins.length === MAX_PINS;
    setChildren($("#pin-form .error"),
      isFull && `At most ${MAX_PINS} tokens can be pinned; unpin one.`);
    if (isFull) return;
    const isNew = otherPins.length === state.pins.length;
    if (isNew) resultsView.trackToken(token_id);
    updateState({ pins: isNew ? [...otherPins, { token, token_id }] : otherPins });
  }

  async function pinEnteredToken(event) {
    event.preventDefault();
    const [model, text] = [getSelected()?.model, $("#pin").value];
    if (!model) return;
    try {
      const row = await lookUpToken(model, text);
      if (model.name !== state.model) return;
      if ($("#pin").value === text) event.target.reset();
      if (!state.pins.some((pin) => pin.token_id === row.token_id)) togglePin(row);
    } catch (error) {
      setChildren($("#pin-form .error"), error.message);
    }
  }

  /** With `onlyIfChanged`, reruns only if the models or lenses have changed. */
  async function refreshModels(onlyIfChanged) {
    const signal = nextRefreshSignal();
    try {
      const models = await fetchModelsAndLenses(signal);
      if (!models.length) throw new Error("No language model is served here at the moment.");
      if (onlyIfChanged && JSON.stringify(models) === JSON.stringify(servedModels)) return;
      servedModels = models;
      if (getSelected()) updateState({});
      else selectModel(servedModels[0].model.name);
    } catch (error) {
      if (!signal.aborted && !(onlyIfChanged && servedModels.length)) {
        resultsView.showError(error.message);
      }
    }
  }

  $("#prompt").value = state.text;
  $("#prompt").oninput = ({ target }) => {
    Object.assign(state, { text: target.value, tokensAfterWindow: 0 });
    runExperiment(DEBOUNCE_MILLISECONDS);
  };
  $("#chat").onchange = ({ target }) => updateState({ chat: target.checked, tokensAfterWindow: 0 });
  $("#model").onchange = ({ target }) => selectModel(target.value);
  $("#lens").onchange = ({ target }) => updateState({ lens: target.value });
  $("#pin-form").onsubmit = pinEnteredToken;
  addEventListener("focus", () => $("#explore").hidden || refreshModels(true));
  return () => refreshModels(true);
}

const isLensCompatible = ({ info }, model) =>
  info.width === model.width
  && (info.revision ?? model.revision) === model.revision
  && info.layers.at(-1) < model.n_layers;

function toLensOption({ artifact, info }, model) {
  const name = info.method === "tuned" ? "Tuned" : "Jacobian";
  const details = [info.control && `${info.control} control`, info.source, artifact.slice(0, 6)];
  return {
    id: artifact,
    label: [name, ...details].filter(Boolean).join(" · "),
    layers: [...new Set([...info.layers, model.n_layers - 1])],
  };
}

async function fetchModelsAndLenses(signal) {
  const [models, ...lensLists] = await Promise.all(
    ["models", "lenses", "lenses?shared=true"].map((path) => requestJson(path, { signal })));
  const storedLenses = [...new Map(lensLists.flat().map((lens) => [lens.artifact, lens])).values()];
  return models.filter((model) => model.kind === "language").map((model) => ({
    model,
    lenses: [
      { id: "logit", label: "Logit", layers: range(0, model.n_layers) },
      ...storedLenses.filter((lens) => isLensCompatible(lens, model))
        .map((lens) => toLensOption(lens, model)),
    ],
  }));
}

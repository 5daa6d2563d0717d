// Turns the explorer's settings into an experiment, runs it, and groups its rows by pane.

import { requestJson } from "./api.js";
import { EDIT_KINDS, createPrompt, parseDraft } from "./edits.js";
import { parseToken, range, toSelector } from "./field_parsing.js";
import { formatCount } from "./format.js";

export const WINDOW_SIZE = 24;
const MAX_TOKENS = 1024;
const MAX_CHARACTERS = 20_000;
const MAX_NEW_TOKENS = 12;

let tokenCache = {};

function checkSize(size, limit, unit) {
  if (size <= limit) return;
  throw new Error(`The prompt has ${formatCount(size, unit)}, and this page takes `
    + `${formatCount(limit, unit)} at most. Shorten it, or run it from Python.`);
}

async function fetchTokens(model, prompt, signal) {
  const body = { model: model.name, prompts: [prompt] };
  const key = JSON.stringify([model.revision, body]);
  if (tokenCache.key !== key) {
    const [{ tokens }] = await requestJson("tokenize", { body, signal });
    tokenCache = { key, tokens };
  }
  checkSize(tokenCache.tokens.length, MAX_TOKENS, "token");
  return tokenCache.tokens;
}

function buildSpec({ model, lens, prompt, pins, tokens, positions }, edits) {
  const tracked = pins.length > 0 && { tokens: pins.map((pin) => pin.token_id) };
  const maxNewTokens = Math.min(MAX_NEW_TOKENS, model.context - tokens.length);
  const gridFields =
    { layers: toSelector(lens.layers), positions: toSelector(positions), top_k: 8 };
  return {
    model: model.name,
    prompts: [prompt],
    conditions: [{ name: "clean" }, edits.length > 0 && { name: "edited", edits }].filter(Boolean),
    measures: [
      { kind: "lens", ...(lens.id !== "logit" && { lens: lens.id }), ...gridFields, ...tracked },
      { kind: "lens", name: "next", layers: -1, top_k: 5, ...tracked },
      maxNewTokens > 0 && { kind: "generate", max_new_tokens: maxNewTokens },
      edits.length > 0 && { kind: "kl" },
    ].filter(Boolean),
  };
}

function buildPane(tables, condition) {
  const getRows = (name) => (tables[name] ?? []).filter((row) => row.condition === condition);
  const cells = Map.groupBy(getRows("lens"), (row) => `${row.layer} ${row.position}`);
  return {
    /** The rows of one cell, by rank. */
    at: (layer, position) => cells.get(`${layer} ${position}`),
    next: getRows("next"),
    generated: getRows("generate")[0],
    kl: getRows("kl")[0]?.kl,
  };
}

/** The API names an edit by its path in the spec, and the page by its title. */
const replaceEditPaths = (message, drafts) =>
  message.replace(/conditions\[1\]\.edits\[(\d+)\](\.?)/g, (_, index, dot) =>
    `${EDIT_KINDS[drafts[index].kind].title} ${+index + 1}${dot && ", "}`);

/** If an edit is invalid, returns the clean pane with the edit's `editError`. */
export async function fetchReadout(settings, signal) {
  const { model, text, chat, drafts, tokensAfterWindow } = settings;
  checkSize(text.length, MAX_CHARACTERS, "character");
  const prompt = createPrompt(text, chat);
  const tokens = await fetchTokens(model, prompt, signal);
  const stop = Math.max(tokens.length - tokensAfterWindow, Math.min(WINDOW_SIZE, tokens.length));
  const positions = range(Math.max(stop - WINDOW_SIZE, 0), stop);
  const context = { ...settings, prompt, tokens, positions };

  async function runWithEdits(edits) {
    const spec = buildSpec(context, edits.map((edit) => edit.spec));
    const tables = await requestJson("run", { body: spec, signal });
    const edited = edits.length > 0 && buildPane(tables, "edited");
    return { ...context, spec, edits, clean: buildPane(tables, "clean"), edited };
  }

  try {
    return await runWithEdits(drafts.map((draft, index) => parseDraft(draft, index, context)));
  } catch (error) {
    if (signal.aborted || !drafts.length) throw error;
    const editError =
      { message: replaceEditPaths(error.message, drafts), isIncomplete: error.isIncomplete };
    return { ...(await runWithEdits([])), editError };
  }
}

/** Returns a lens row for the token that `text` names. Only a worker has the tokenizer. */
export async function lookUpToken(model, text) {
  const measures = [{ kind: "lens", layers: 0, top_k: 0, tokens: [parseToken(text)] }];
  const body = { model: model.name, prompts: [{ token_ids: [0] }], measures };
  try {
    return (await requestJson("run", { body })).lens[0];
  } catch (error) {
    const message = error.message.replace(/^measures\S*: /, "");
    throw new Error(message.replace(/'s id$/, "'s id, as #123"));
  }
}

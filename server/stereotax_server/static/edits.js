// The kinds of edit: their fields, their defaults, their specs, and the forms that show them.
// A draft holds the text of each field. A context has the model, its lenses and the prompt.

import { h, renderOptions } from "./dom.js";
import * as fields from "./field_parsing.js";

const choiceField = (label, ...values) =>
  ({ label, choices: () => values.map((value) => [value, value]) });
const tokenField = (label) => ({ label, parse: fields.parseToken, hint: 'word, "exact" or #id' });
const indicesField = (label, size) => ({
  label,
  parse: (text, { model }) => fields.parseIndices(text, model[size] ?? 0),
  hint: "0-2, 5 or all",
});
const positionsField = (label) => ({
  label,
  parse: (text, { tokens }) => fields.parsePositions(text, tokens.length),
  hint: "3-4, last, generated or all",
});
const optional = (field, hint = field.hint) => ({ ...field, hint, optional: true });

const layers = indicesField("Layers", "n_layers");
const strength = { label: "Strength", parse: fields.parseNumber };
const lens = {
  label: "Lens",
  choices: ({ lenses }) => lenses.map(({ id, label }) => [id, label]),
};

const tokenDirection = (token, lens) =>
  ({ kind: "token", token, ...(lens !== "logit" && { lens }) });
const crossProduct = (layers, units) =>
  layers.flatMap((layer) => units.map((unit) => [layer, unit]));
const toSiteFields = ({ layers, positions }) => (
  { layers: fields.toSelector(layers), positions: fields.toSelector(positions) }
);

export const createPrompt = (text, chat) =>
  chat ? { messages: [{ role: "user", content: text }] } : { text };

export const EDIT_KINDS = {
  steer: {
    title: "Steer",
    help: "Add a token's direction to the state",
    fields: {
      layers,
      positions: positionsField("Positions"),
      token: tokenField("Towards"),
      lens,
      strength,
      scale: choiceField("Scale", "relative", "unit", "raw"),
    },
    getDefaults: () => ({ strength: "0.2", scale: "relative" }),
    toSpec: (values) => ({
      ...toSiteFields(values),
      vector: tokenDirection(values.token, values.lens),
      strength: values.strength,
      scale: values.scale,
    }),
  },
  swap: {
    title: "Swap",
    help: "Exchange the state's components along two tokens' directions",
    fields: {
      layers,
      positions: positionsField("Positions"),
      source: tokenField("Source"),
      target: tokenField("Target"),
      strength,
      lens,
    },
    getDefaults: ({ top }) => ({ source: top, strength: "1" }),
    toSpec: (values) => ({
      ...toSiteFields(values),
      source: tokenDirection(values.source, values.lens),
      target: tokenDirection(values.target, values.lens),
      strength: values.strength,
    }),
  },
  patch: {
    title: "Patch",
    help: "Replace the state with that of another prompt",
    fields: {
      layers,
      positions: positionsField("Positions"),
      donor: {
        label: "Donor prompt",
        isMultiline: true,
        parse: (text, { chat }) => createPrompt(text, chat),
      },
      from: optional({
        label: "Donor position",
        parse: (text, { model }) => fields.parsePositions(text, model.context),
      }, "the same"),
      site: choiceField("Site", "resid", "attn_out", "mlp_out"),
    },
    getDefaults: ({ text, positions }) => (
      { donor: text, positions: positions ?? "last", site: "resid" }
    ),
    toSpec: (values) => ({
      ...toSiteFields(values),
      site: values.site,
      vector: {
        kind: "activation",
        prompts: [values.donor],
        ...(values.from && { position: fields.toSelector(values.from) }),
      },
    }),
  },
  lesion: {
    title: "Lesion",
    help: "Pin heads or neurons to their mean, to zero, or to another text's values",
    fields: {
      layers,
      positions: positionsField("Positions"),
      heads: optional(indicesField("Heads", "n_heads")),
      neurons: optional(indicesField("Neurons", "n_neurons")),
      fill: choiceField("Fill", "mean", "zero", "resample"),
    },
    getDefaults: () => ({ heads: "all", fill: "mean" }),
    toSpec: (values) => ({
      ...(values.heads && { heads: crossProduct(values.layers, values.heads) }),
      ...(values.neurons && { neurons: crossProduct(values.layers, values.neurons) }),
      positions: fields.toSelector(values.positions),
      fill: values.fill,
    }),
  },
  knockout: {
    title: "Knockout",
    help: "Hide these tokens from the attention of later ones",
    fields: {
      layers,
      positions: positionsField("Keys"),
      queries: positionsField("Queries"),
      heads: optional(indicesField("Heads", "n_heads"), "all"),
    },
    getDefaults: ({ positions }) => ({ positions: positions ?? "", queries: "last, generated" }),
    toSpec: (values) => ({
      layers: fields.toSelector(values.layers),
      keys: fields.toSelector(values.positions),
      queries: fields.toSelector(values.queries),
      ...(values.heads && { heads: values.heads }),
    }),
  },
};

/** `selection` has `layers`, `lens` and optionally `positions` and `top`, all as field text. */
export function createDraft(kind, selection) {
  const defaults = EDIT_KINDS[kind].getDefaults(selection);
  const initial = { ...selection, positions: selection.positions ?? "all", ...defaults };
  const texts = Object.keys(EDIT_KINDS[kind].fields).map((name) => [name, initial[name] ?? ""]);
  return { kind, ...Object.fromEntries(texts) };
}

/** Returns the draft's `spec`, and the `layers` and `positions` of the grid that it edits. */
export function parseDraft(draft, index, context) {
  const kind = EDIT_KINDS[draft.kind];
  const values = {};
  for (const [name, field] of Object.entries(kind.fields)) {
    const [text, title] = [draft[name], `${kind.title} ${index + 1}`];
    if (!text.trim()) {
      if (field.optional) continue;
      throw Object.assign(new Error(`${title}: fill in “${field.label}”.`), { isIncomplete: true });
    }
    try {
      values[name] = field.parse ? field.parse(text, context) : text;
    } catch (error) {
      throw new Error(`${title}, ${field.label}: ${error.message}`);
    }
  }
  return {
    spec: { kind: draft.kind, ...kind.toSpec(values) },
    layers: values.layers,
    positions: fields.resolvePromptPositions(values.positions, context.tokens.length),
  };
}

function renderControl(draft, name, field, context, onChange) {
  const oninput = (event) => {
    draft[name] = event.target.value;
    onChange();
  };
  if (field.choices) {
    const choices = field.choices(context);
    if (!choices.some(([value]) => value === draft[name])) {
      choices.push([draft[name], "(unavailable)"]);
    }
    return h("select", { name, oninput }, renderOptions(choices, draft[name]));
  }
  const attributes =
    { name, oninput, spellcheck: "false", autocomplete: "off", autocapitalize: "off" };
  return field.isMultiline
    ? h("textarea", { ...attributes, rows: 2, dir: "auto" }, draft[name])
    : h("input", { ...attributes, value: draft[name], placeholder: field.hint, title: field.hint });
}

export function renderEditForm(draft, index, context, onChange, onRemove) {
  const kind = EDIT_KINDS[draft.kind];
  const title = `${kind.title} ${index + 1}`;
  return h("li", { class: "card", "aria-label": title },
    h("div", { class: "flex-row wide" },
      h("strong", { title: kind.help }, title),
      h("button", { class: "plain", "aria-label": `Remove ${title}`, onclick: onRemove }, "✕")),
    Object.entries(kind.fields).map(([name, field]) =>
      h("label", { class: field.isMultiline && "wide" },
        field.label, renderControl(draft, name, field, context, onChange))),
  );
}

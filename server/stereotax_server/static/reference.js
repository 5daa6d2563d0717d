// The API's reference, rendered from its OpenAPI document.

import { $, h, renderTable, setChildren } from "./dom.js";
import { formatAsJson } from "./spec_format.js";

const renderProse = (text = "") =>
  text.split("`").map((part, i) => (i % 2 ? h("code", {}, part) : part));
const joinAlternatives = (options) =>
  options.flatMap((option, i) => (i ? [" | ", option] : [option]));

function renderType(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").pop();
    return h("a", { href: `#${name}` }, name);
  }
  const options = schema.anyOf ?? schema.oneOf;
  if (options) return joinAlternatives(options.map(renderType));
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return joinAlternatives(schema.enum.map((value) => JSON.stringify(value)));
  if (schema.items) return ["[", renderType(schema.items), "]"];
  if (schema.additionalProperties) return ["{name: ", renderType(schema.additionalProperties), "}"];
  return schema.type ?? "any";
}

function renderFields(entries) {
  const rows = entries.map(({ name, schema, required }) => [
    h("code", {}, name),
    h("code", {}, renderType(schema)),
    required ? "required" : h("code", {}, JSON.stringify(schema.default)),
    renderProse(schema.description),
  ]);
  return rows.length > 0 && renderTable(["Field", "Type", "Default", ""], rows);
}

function renderRoute(path, method, { description, parameters = [], requestBody, responses }) {
  const body = Object.values(requestBody?.content ?? {})[0];
  const responseSchema = Object.values(responses)[0].content?.["application/json"]?.schema;
  return h("section", {},
    h("h3", {}, h("code", {}, `${method.toUpperCase()} ${path}`)),
    h("p", {}, renderProse(description)),
    body?.schema.$ref && h("p", {}, "Takes ", renderType(body.schema)),
    body?.schema.properties && renderFields(listProperties(body.schema)),
    (responseSchema?.$ref || responseSchema?.items)
      && h("p", {}, "Returns ", renderType(responseSchema)),
    renderFields(parameters.filter((parameter) => parameter.in !== "path")),
    Object.values(body?.examples ?? {}).map(({ summary, value }) =>
      h("details", {}, h("summary", {}, summary), h("pre", {}, formatAsJson(value)))),
  );
}

const listProperties = ({ properties = {}, required = [] }) =>
  Object.entries(properties).map(([name, schema]) => (
    { name, schema, required: required.includes(name) }
  ));

const { info, paths, components } = await (await fetch("openapi.json")).json();
setChildren($("main"),
  h("h1", {}, `HTTP API ${info.version}`),
  h("p", {}, renderProse(info.description)),
  h("h2", {}, "Routes"),
  Object.entries(paths).map(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => renderRoute(path, method, operation))),
  h("h2", {}, "Types"),
  Object.entries(components.schemas).map(([name, schema]) =>
    h("section", { id: name },
      h("h3", {}, name),
      h("p", {}, renderProse(schema.description)),
      renderFields(listProperties(schema)) || h("code", {}, renderType(schema)))),
);
document.getElementById(location.hash.slice(1))?.scrollIntoView();

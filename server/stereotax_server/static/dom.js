// DOM helpers. A string always becomes a text node, never markup.

export const $ = (selector, root = document) => root.querySelector(selector);

const isAbsent = (value) => value === undefined || value === null || value === false;
const flattenChildren = (children) => children.flat(Infinity).filter((child) => !isAbsent(child));

function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (!isAbsent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  populate(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const setChildren = (element, ...children) =>
  element.replaceChildren(...flattenChildren(children));

/** Like `setChildren`, but unchanged elements stay, so they keep their focus and scroll position.
 * They keep their listeners too, so whatever a listener closes over must be in an attribute. */
export function patchChildren(element, ...children) {
  const [oldNodes, newNodes] = [[...element.childNodes], [...h("div", {}, children).childNodes]];
  newNodes.forEach((newNode, i) => {
    if (!oldNodes[i]) element.append(newNode);
    else if (oldNodes[i].cloneNode().isEqualNode(newNode.cloneNode())) {
      patchChildren(oldNodes[i], ...newNode.childNodes);
    } else oldNodes[i].replaceWith(newNode);
  });
  oldNodes.slice(newNodes.length).forEach((oldNode) => oldNode.remove());
}

/** `choices` are pairs of a value and its label. */
export const renderOptions = (choices, selected) =>
  choices.map(([value, label]) => h("option", { value, selected: value === selected }, label));

/** A group of toggle buttons, of which exactly one is pressed. */
export function renderToggleGroup(element, choices, selected, onSelect) {
  const hasFocus = element.contains(document.activeElement);
  element.classList.add("toggle-group");
  setChildren(element, choices.map(([value, label]) =>
    h("button", { "aria-pressed": `${value === selected}`, onclick: () => onSelect(value) },
      label)));
  if (hasFocus) $("[aria-pressed=true]", element)?.focus();
  return element;
}

export const renderTable = (columns, rows) =>
  h("div", { class: "scroll" }, h("table", { class: "list" },
    h("thead", {}, h("tr", {}, columns.map((column) => h("th", {}, column)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))))));

export const renderAlert = (message) => h("p", { class: "error", role: "alert" }, message);

// Formats a spec as JSON or as Python.

const MAX_LINE_WIDTH = 88;
const PYTHON_CLASSES = {
  steer: "Steer",
  swap: "Swap",
  patch: "ComposedPatch",
  lesion: "LesionSet",
  knockout: "KnockoutWindow",
  token: "TokenDirection",
  activation: "Activation",
  lens: "LensReadout",
  generate: "Generate",
  kl: "KL",
};

const isScalar = (value) => typeof value !== "object" || value === null;

/** `getClassName` gives an object's Python class, if any. Only long lines are wrapped. */
function formatValue(value, indentUnit, getClassName, indent = "", prefixLength = 0) {
  if (isScalar(value)) return JSON.stringify(value); // the page's specs hold no booleans or nulls
  const [isList, className] = [Array.isArray(value), getClassName(value)];
  const [open, close] = isList ? "[]" : className ? [`sx.${className}(`, ")"] : "{}";
  const innerIndent = indent + indentUnit;
  const parts = Object.entries(value).filter(([key]) => !className || key !== "kind")
    .map(([key, item]) => {
      const label = isList ? "" : className ? `${key}=` : `${JSON.stringify(key)}: `;
      return label + formatValue(item, indentUnit, getClassName, innerIndent, label.length);
    });
  const line = open + parts.join(", ") + close;
  const isNumeric = isList && value.flat().every((item) => typeof item === "number");
  const width = indent.length + prefixLength + line.length;
  if (isNumeric || (!line.includes("\n") && width < MAX_LINE_WIDTH)) return line;
  return `${open}\n${parts.map((part) => innerIndent + part).join(",\n")}\n${indent}${close}`;
}

export const formatAsJson = (spec) => `${formatValue(spec, "  ", () => null)}\n`;

export function formatAsPython(spec, url) {
  const getClassName = (value) =>
    value === spec ? "Experiment"
      : spec.conditions.includes(value) ? "Condition"
        : PYTHON_CLASSES[value.kind];
  return `import stereotax as sx

lab = sx.connect(${JSON.stringify(url)})  # unless you run it here, set STEREOTAX_TOKEN
experiment = ${formatValue(spec, "    ", getClassName)}
result = lab.run(experiment)
print(result["next"])
`;
}

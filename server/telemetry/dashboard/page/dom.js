// Elements are built from nodes and strings, never from markup, so a model's text stays text.

const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function figure(value) {
  if (value === undefined) return "–";
  return value.toLocaleString("en", { maximumSignificantDigits: 3, notation: value < 1e4 ? "standard" : "compact" });
}

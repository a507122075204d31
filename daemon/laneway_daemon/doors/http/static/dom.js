// These functions build elements. A string becomes a text node, and is never parsed as markup.

export const byId = (id) => document.getElementById(id);

/** Create an HTML element with these attributes and children. */
export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

/** Create an SVG element with these attributes and children. */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Set an element's attributes, append its children, and return it. */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

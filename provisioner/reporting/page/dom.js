// Makes elements. All text from the service goes through here, and becomes only text nodes and attribute values.

// Control characters, line breaks and direction marks are shown as escapes. Joiners stay: some scripts need them.
const UNPRINTABLE = /(?![\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
export const printable = (text) =>
  text.replace(UNPRINTABLE, (c) => (c === "\n" ? "\\n" : `\\u{${c.codePointAt(0).toString(16)}}`));

// `attributes` is an object, or a string of classes. A child is a node, a text, a number, a list of those, or nothing.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (value || value === 0) node.setAttribute(name, printable(String(value)));
  }
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (typeof child === "number") node.append(child.toLocaleString("en"));
    else if (child) node.append(printable(child));
  }
  return node;
}

export const el = (name, attributes = "", ...children) => fill(document.createElement(name), attributes, children);
export const svg = (name, attributes = "", ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

// DOM helpers. Strings are always inserted as text, never as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Returns a `<p>` with `text`, or an empty string if `text` is falsy. */
export const createParagraph = (text, className = "") =>
  text ? createElement("p", { className }, text) : "";

export const createButton = (onclick, ...children) =>
  createElement("button", { type: "button", onclick }, ...children);

export function downloadBlob(blob, fileName) {
  const url = URL.createObjectURL(blob);
  createElement("a", { href: url, download: fileName }).click();
  // The browser reads the URL asynchronously after the click.
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

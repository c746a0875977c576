// The settings and UI strings that web/page.py embeds in the page.
import { createElement, getElement } from "./dom.js";

export const settings = JSON.parse(getElement("settings").textContent);
export const { task } = settings;

/** Returns the `{label, name, advice}` of a class, or of a grade's text such as "grade 2". */
export const findClass = (label) => settings.names.find((entry) => entry.label === label);

/** Returns the UI string `key` with its placeholders replaced by `values`. */
export const formatText = (key, values = {}) =>
  settings.text[key].replace(/\{(\w+)\}/g, (_, name) => values[name]);

/** Wraps user text in `<bdi>`. Otherwise a right-to-left page displays "12-B" as "B-12". */
export const isolateText = (text) => createElement("bdi", {}, text);

/** Like `formatText`, but returns a `<span>` in which each value is isolated. */
export function renderText(key, values = {}) {
  const parts = settings.text[key].split(/\{(\w+)\}/);
  const nodes = parts.map((part, index) => (index % 2 ? isolateText(values[part]) : part));
  return createElement("span", {}, ...nodes);
}

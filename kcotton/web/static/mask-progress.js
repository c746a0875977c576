// Renders the masks by class, the list of photos to reopen, and the next commands.

import { createButton, createElement, getElement } from "./dom.js";
import { listDraftIds } from "./mask-drafts.js";

const RECOMMENDED_MASK_COUNT = 20;

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

// A line must not break at an option's hyphens.
const wrapWords = (text) =>
  text.split(/( )/).map((word) => (word === " " ? word : createElement("span", {}, word)));

function describeClass(label, photoCount, masks) {
  const members = masks.filter((mask) => mask.label === label);
  const severities = members.map((mask) => mask.severity).filter((value) => value !== null);
  const limits = new Set([Math.min(...severities), Math.max(...severities)].map(formatPercent));
  const range = severities.length ? `, ${[...limits].join(" to ")} lesion` : "";
  return `${label || "No class"}: ${members.length} of ${photoCount}${range}`;
}

export function renderProgress({ progress, commands }, openPhoto) {
  const { masks, skipped, photo_counts: photoCounts } = progress;
  getElement("count").textContent = `${masks.length} saved`;
  getElement("classes").replaceChildren(
    ...Object.entries(photoCounts).map(([label, count]) =>
      createElement("li", {}, describeClass(label, count, masks)),
    ),
  );
  const draftIds = new Set(listDraftIds());
  const createEntry = ({ id, name }, status) =>
    createButton(
      () => openPhoto(id),
      `${name}: ${status}${draftIds.has(id) ? ", with unsaved strokes" : ""}`,
    );
  getElement("entries").replaceChildren(
    ...masks
      .toReversed()
      .map((mask) =>
        createEntry(mask, mask.severity === null ? "lesions only" : formatPercent(mask.severity)),
      ),
    ...skipped.toReversed().map((entry) => createEntry(entry, "skipped")),
  );
  getElement("advice").textContent =
    masks.length < RECOMMENDED_MASK_COUNT
      ? `Save about ${RECOMMENDED_MASK_COUNT} masks. Then, to measure every leaf, type:`
      : "You have enough masks to start. To measure every leaf, type:";
  getElement("commands").replaceChildren(
    ...commands.map((command) => createElement("code", {}, ...wrapWords(command))),
  );
}

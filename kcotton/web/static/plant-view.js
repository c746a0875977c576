// Renders the open plant: its verdict, its leaves and its pending photos.
import { describeLeaf, describePlant, formatAnnotation, isMeasured } from "./answer.js";
import { createCorrectionControls } from "./correction-view.js";
import { createButton, createElement, createParagraph, getElement } from "./dom.js";
import { applyCorrection, splitLabel } from "./plant.js";
import { findClass, formatText, isolateText, renderText, settings, task } from "./settings.js";

let objectUrls = [];
let renderedLeaves;

function createFigure(blob, caption, ...legend) {
  const src = URL.createObjectURL(blob);
  objectUrls.push(src);
  const image = createElement("img", { src, alt: caption });
  return createElement("figure", {}, image, createElement("figcaption", {}, ...legend, caption));
}

function createColorScale() {
  const bar = createElement("div", { className: "scale" });
  const stops = settings.colors.filter((_, level) => level % 51 === 0);
  const colors = stops.map((color) => `rgb(${color.slice(0, 3)})`);
  bar.style.background = `linear-gradient(to right, ${colors})`;
  const labels = ["less", "more"].map((key) => createElement("span", {}, formatText(key)));
  return [bar, createElement("div", { className: "ends" }, ...labels)];
}

function createPictures(leaf, { status }) {
  const figures = [createFigure(leaf.picture, formatText("photo"))];
  // A heatmap is the evidence for the predicted disease. On any other leaf it resembles damage.
  const labels = status === "diseased" ? splitLabel(applyCorrection(leaf, task).label, task) : [];
  // The leaves that kcotton 0.3.0 stored have one `heatmap`.
  for (const { label, picture } of leaf.heatmaps ?? [
    { label: leaf.label, picture: leaf.heatmap },
  ]) {
    if (!picture || !labels.includes(label)) continue;
    const key = task.kind === "multi_label" ? "label_heatmap" : "heatmap";
    const caption = formatText(key, { name: findClass(label).name });
    figures.push(createFigure(picture, caption, ...createColorScale()));
  }
  if (isMeasured(leaf)) figures.push(createFigure(leaf.lesions, formatText("lesions")));
  return createElement("div", { className: "pictures" }, ...figures);
}

function createSimilarPhotos(leaf) {
  if (!leaf.label || !leaf.similar?.length) return "";
  const figures = leaf.similar.map(({ picture, label }) =>
    createFigure(picture, formatAnnotation(label)),
  );
  return createElement(
    "details",
    { className: "controls" },
    createElement("summary", {}, formatText("similar")),
    createElement("div", { className: "similar" }, ...figures),
  );
}

function createLeafControls(leaf, actions) {
  const removeButton = createButton(() => actions.removeLeaf(leaf.id), formatText("remove"));
  return createElement(
    "div",
    { className: "controls" },
    ...createCorrectionControls(leaf, (fields) => actions.correctLeaf(leaf.id, fields)),
    createElement("div", { className: "row" }, removeButton),
  );
}

const createDetails = ({ detail, severity }) => [
  createParagraph(detail),
  createParagraph(severity),
];

function renderVerdict(leaves) {
  const verdict = getElement("verdict");
  if (!leaves.length) return verdict.replaceChildren();
  const answer = describePlant(leaves);
  const leafCount = formatText("leaves", { count: leaves.length });
  verdict.className = `card ${answer.status}`;
  verdict.replaceChildren(
    createElement("small", {}, `${formatText("this_plant")} · ${leafCount}`),
    createElement("h2", {}, answer.name),
    ...createDetails(answer),
    createParagraph(answer.advice, "advice"),
  );
}

export function renderLeaves(leaves, actions) {
  // An unnecessary render would reload the images and close an open `<select>`.
  const signature = JSON.stringify(
    leaves.map(({ id, checked, checkedGrade, heatmaps }) => [
      id,
      checked,
      checkedGrade,
      heatmaps?.map(({ picture }) => picture.size),
    ]),
  );
  if (signature === renderedLeaves) return;
  renderedLeaves = signature;

  const focusedId = document.activeElement.id;
  for (const url of objectUrls) URL.revokeObjectURL(url);
  objectUrls = [];
  renderVerdict(leaves);
  const articles = leaves.map((leaf, index) => {
    const answer = describeLeaf(leaf);
    const title = formatText("leaf", { number: index + 1 });
    return createElement(
      "article",
      {},
      createElement("h3", {}, title, ": ", isolateText(answer.name)),
      // The verdict already shows a single leaf's details.
      ...(leaves.length > 1 ? createDetails(answer) : []),
      createPictures(leaf, answer),
      createSimilarPhotos(leaf),
      createLeafControls(leaf, actions),
    );
  });
  getElement("leaves").replaceChildren(...articles.reverse());
  getElement(focusedId)?.focus({ preventScroll: true });
}

export function renderPendingPhotos(photos, failedIds, actions) {
  const items = photos.map((photo) => {
    const key = failedIds.has(photo.id) ? "failed" : "pending";
    return createElement(
      "div",
      { className: "row" },
      createParagraph(renderText(key, { file: photo.file.name })),
      createButton(() => actions.removePhoto(photo), formatText("remove")),
    );
  });
  getElement("pending").replaceChildren(...items);
}

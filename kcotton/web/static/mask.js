// The outlining page. The edited mask is always the task's mask with `strokes` painted on it.

import { getElement } from "./dom.js";
import { deleteDraft, readDraft, writeDraft } from "./mask-drafts.js";
import { formatPercent, renderProgress } from "./mask-progress.js";
import {
  BRUSHES,
  computeSeverity,
  decodeMask,
  drawOverlay,
  encodeMask,
  paintSegment,
} from "./mask-raster.js";
import { Viewport } from "./mask-viewport.js";

const TOOLS = [...Object.keys(BRUSHES), "move"];
const REQUEST_TIMEOUT_MS = 30_000;
// The second tap of a double tap must not save or skip the next photo unseen.
const MIN_DISPLAY_MS = 600;
const HINTS = {
  proposal: "This is a proposal. Correct it, then save it.",
  saved: "This is the saved mask.",
  imported:
    "This mask is from another tool. Saving makes a new file, and leaves that one as it is.",
};

const overlay = getElement("overlay");
let task = null;
let mask = null;
let strokes = [];
let undoneStrokes = [];
let tool = "lesion";
let contourThickness = 1;
let isBusy = false;
let displayTime = 0;
let conflictingRevision = "";

const viewport = new Viewport(getElement("viewer"), getElement("stage"), {
  startStroke(point) {
    if (!task || isBusy || tool === "move") return false;
    setOverlayHidden(false);
    const radius = Math.max(0.75, getElement("size").valueAsNumber / 2 / viewport.scale);
    strokes.push({ brush: tool, radius, points: [] });
    extendStroke(point);
    return true;
  },
  extendStroke,
  endStroke() {
    undoneStrokes = [];
    commitStrokes();
  },
  cancelStroke() {
    strokes.pop();
    replayStrokes();
  },
  hover(point) {
    const cursor = getElement("cursor");
    cursor.hidden = !point || !task || tool === "move";
    if (cursor.hidden) return;
    const size = `${getElement("size").value}px`;
    const [left, top] = point.map((value) => `${value}px`);
    Object.assign(cursor.style, { left, top, width: size, height: size });
  },
  changeView() {
    const thickness = Math.max(1, Math.round(1 / viewport.scale));
    if (!mask || thickness === contourThickness) return;
    contourThickness = thickness;
    drawOverlay(overlay, mask, contourThickness);
  },
});

function extendStroke(point) {
  const stroke = strokes.at(-1);
  stroke.points.push(point.map((value) => Math.round(value * 10) / 10));
  const bounds = paintSegment(mask, stroke, stroke.points.length - 1);
  drawOverlay(overlay, mask, contourThickness, bounds);
}

function replayStrokes() {
  mask = decodeMask(task.mask);
  for (const stroke of strokes) {
    for (const index of stroke.points.keys()) paintSegment(mask, stroke, index);
  }
  drawOverlay(overlay, mask, contourThickness);
}

function commitStrokes() {
  renderStatus();
  try {
    writeDraft(task, strokes);
  } catch {
    showProblem("This browser has no room to keep your strokes. Save before you leave the page.");
  }
}

function moveStroke(source, destination) {
  if (!source.length) return;
  destination.push(source.pop());
  replayStrokes();
  commitStrokes();
}

function renderStatus() {
  const severity = computeSeverity(mask);
  getElement("severity").textContent =
    severity === null ? "No leaf" : `${formatPercent(severity)} lesion`;
  getElement("hint").textContent = strokes.length
    ? "Your strokes are not saved yet."
    : HINTS[task.origin];
  getElement("undo").disabled = !strokes.length;
  getElement("redo").disabled = !undoneStrokes.length;
}

function selectTool(name) {
  tool = name;
  for (const other of TOOLS) getElement(`tool-${other}`).ariaPressed = other === name;
}

function setOverlayHidden(isHidden) {
  overlay.hidden = isHidden;
  getElement("hide").ariaPressed = isHidden;
}

function showProblem(message, isConflict = false) {
  getElement("problem").textContent = message;
  getElement("conflict").hidden = !isConflict;
  if (message) scrollTo(0, 0);
}

async function sendRequest(path, body) {
  const headers = { "Content-Type": "application/json" };
  const options = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(path, { ...options, signal }).catch(() => {
    throw new Error("kcotton does not answer. Your strokes are kept; try again when it runs.");
  });
  const content = await response.json().catch(() => ({}));
  if (response.ok) return content;
  const message = typeof content.detail === "string" ? content.detail : `Error ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, revision: content.revision });
}

/** Shows the photo with `id` or, by default, the one that the server selects. */
async function loadTask(id = "") {
  const state = await sendRequest(`api/state?${new URLSearchParams({ photo: id })}`);
  if (state.task) {
    const image = Object.assign(new Image(), { id: "photo", alt: "The leaf to outline" });
    image.src = `api/photo/${state.task.id}`;
    await image.decode();
    getElement("photo").replaceWith(image);
  }
  ({ task, strokes } = readDraft(state.task?.id) ?? { task: state.task, strokes: [] });
  mask = null;
  undoneStrokes = [];
  history.replaceState(null, "", `#${task?.id ?? ""}`);
  getElement("stage").hidden = getElement("caption").hidden = !task;
  getElement("empty").hidden = Boolean(task);
  getElement("empty").textContent = "No more leaves are left to outline.";
  getElement("hint").textContent = "";
  renderProgress(state, (photoId) => runAction(() => loadTask(photoId)));
  if (!task) return;
  const isLabelInName = !task.label || task.name.startsWith(`${task.label}/`);
  getElement("name").textContent = isLabelInName ? task.name : `${task.name} (${task.label})`;
  Object.assign(overlay, { width: task.mask.width, height: task.mask.height });
  setOverlayHidden(false);
  replayStrokes();
  viewport.reset(mask.width, mask.height);
  renderStatus();
  scrollTo(0, 0);
  displayTime = performance.now();
}

async function saveMask(revision) {
  await sendRequest(`api/masks/${task.id}`, { mask: encodeMask(mask), revision });
  deleteDraft(task.id);
  getElement("last").textContent = `Saved ${task.name}: ${getElement("severity").textContent}.`;
  await loadTask();
}

async function skipPhoto() {
  await sendRequest(`api/skipped/${task.id}`, {});
  getElement("last").textContent = `Skipped ${task.name}.`;
  await loadTask();
}

/** Runs `action` with the controls disabled, and shows any error. */
async function runAction(action) {
  if (isBusy) return;
  isBusy = getElement("controls").disabled = true;
  try {
    await action();
    showProblem("");
  } catch (error) {
    conflictingRevision = error.revision;
    showProblem(error.message, error.status === 409);
  }
  isBusy = false;
  getElement("controls").disabled = !task;
}

function runDecision(action) {
  if (performance.now() - displayTime >= MIN_DISPLAY_MS) runAction(action);
}

const clickHandlers = {
  undo: () => moveStroke(strokes, undoneStrokes),
  redo: () => moveStroke(undoneStrokes, strokes),
  "zoom-in": () => viewport.zoomBy(2),
  "zoom-out": () => viewport.zoomBy(1 / 2),
  hide: () => setOverlayHidden(!overlay.hidden),
  save: () => runDecision(() => saveMask(task.revision)),
  skip: () => runDecision(skipPhoto),
  "keep-mine": () => runAction(() => saveMask(conflictingRevision)),
  "keep-theirs": () =>
    runAction(() => {
      deleteDraft(task.id);
      return loadTask(task.id);
    }),
};
for (const name of TOOLS) clickHandlers[`tool-${name}`] = () => selectTool(name);
for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;

document.onkeydown = (event) => {
  // A stroke in progress must stay the last of `strokes`.
  if (event.altKey || getElement("viewer").matches(":active")) return;
  const key = event.key.toLowerCase();
  const id =
    event.ctrlKey || event.metaKey
      ? { z: event.shiftKey ? "redo" : "undo", y: "redo" }[key]
      : ({ h: "hide", "+": "zoom-in", "-": "zoom-out" }[key] ?? `tool-${TOOLS[key - 1]}`);
  if (!(id in clickHandlers)) return;
  event.preventDefault();
  getElement(id).click();
};

selectTool(tool);
// The URL may name a photo of an earlier session.
runAction(() => loadTask(location.hash.slice(1)).catch(() => loadTask()));

// The diagnosis page's state and event handlers.
import { createElement, downloadBlob, getElement } from "./dom.js";
import { registerServiceWorker } from "./install.js";
import { createId, PlantLog } from "./log.js";
import { createLogZip } from "./log-export.js";
import { createPlotName, renderLog } from "./log-view.js";
import { DeviceAnalyzer } from "./on-device.js";
import { PhotoQueue } from "./photo-queue.js";
import { SEPARATOR } from "./plant.js";
import { renderLeaves, renderPendingPhotos } from "./plant-view.js";
import { filterByVisit, formatLocalDate } from "./plots.js";
import { getPosition, isGeolocationBlocked } from "./position.js";
import { ServerAnalyzer } from "./server.js";
import { formatText, isolateText, renderText, settings } from "./settings.js";

// The tab's state, which `history.state` keeps across a reload. `plot` is the plot of new plants,
// `currentId` is the plant being photographed, and `editedId` is an earlier plant being edited.
const session = { currentId: createId(), ...history.state?.session };
let isLogLoaded = false;
/** Reverts the last removal, if there is one. */
let undoRemoval;
/** The plot that the edited plant had when it was opened. */
let originalPlot;

const labels = settings.names.map(({ label }) => label);
// The separator keeps a single-label page from loading the plants that have several labels.
if (settings.task.kind === "multi_label") labels.push(SEPARATOR);
const log = new PlantLog(labels, render);
const analyzer = settings.standalone ? new DeviceAnalyzer() : new ServerAnalyzer();
const queue = new PhotoQueue(log, analyzer, { onChange: render, onProblem: showProblem });

const getOpenId = () => session.editedId ?? session.currentId;
const hasPhotos = (id) => Boolean(log.getPlant(id)?.leaves.length || log.getPhotos(id).length);

/** Returns the open plant. An empty current plant is a draft that follows the plot field. */
function getOpenPlant() {
  const id = getOpenId();
  if (session.editedId || hasPhotos(id)) return log.getPlant(id);
  return { id, plot: session.plot ?? "", time: Date.now(), leaves: [] };
}

function updateSession(fields) {
  history.replaceState({ session: Object.assign(session, fields) }, "");
  render();
}

function showProblem(key, values) {
  getElement("problem").append(createElement("p", {}, renderText(key, values)));
}

/** Returns the plants of the plot whose name the user may be correcting, and the new name. */
function getRenameCandidates(plant) {
  const [oldPlot, newPlot] = session.editedId
    ? [originalPlot ?? plant.plot, plant.plot]
    : [plant.plot, session.plot ?? plant.plot];
  const plants = oldPlot === newPlot ? [] : log.getPlants();
  return { plants: filterByVisit(plants, { ...plant, plot: oldPlot }), oldPlot, newPlot };
}

/** A changed plot field is either a correction or the next plot, so the user chooses. */
function renderPlotChange(plant) {
  const { plants, oldPlot, newPlot } = getRenameCandidates(plant);
  const values = { old: oldPlot || "–", new: newPlot || "–", count: plants.length };
  getElement("plot-change").hidden = !plants.length;
  getElement("plot-kept").hidden = getElement("move").hidden = Boolean(session.editedId);
  getElement("rename").hidden = !session.editedId && plants.length < 2;
  setContent("plot-kept", renderText("plot_kept", values));
  setContent("move", renderText("move_plant", values));
  setContent("rename", renderText("rename_plot", values));
}

/** Replaces the children of element `id` if its text differs, so that live regions stay quiet. */
function setContent(id, ...children) {
  const content = createElement("span", {}, ...children);
  if (getElement(id).textContent !== content.textContent) {
    getElement(id).replaceChildren(...content.childNodes);
  }
}

function getStatusKey(plant) {
  if (queue.state === "unsupported") return "cannot_start";
  if (queue.state === "loading" || !isLogLoaded) return "loading";
  if (queue.isBusy) return "working";
  return hasPhotos(plant.id) ? undefined : "ready";
}

function render() {
  // The edited plant is undefined until the log is loaded.
  const plant = getOpenPlant();
  if (!plant) return;
  const isEditing = Boolean(session.editedId);
  const visit = filterByVisit(log.getPlants(session.editedId), plant);
  const number = visit.filter(({ id }) => id < plant.id).length + 1;
  const statusKey = getStatusKey(plant);
  const takeKey = hasPhotos(plant.id) ? "add_leaf" : "take_photo";

  document.body.classList.toggle("editing", isEditing);
  getElement("editing").hidden = !isEditing;
  setContent(
    "plant-name",
    isolateText(`${formatText("plant")} ${number}`),
    " · ",
    createPlotName(plant.plot),
  );
  setContent("plot-label", formatText(isEditing ? "edited_plot" : "plot"));
  setContent("status", statusKey ? formatText(statusKey) : "");
  setContent("take", formatText(isEditing ? "add_to_edited" : takeKey, { number }));
  setContent("next", formatText(isEditing ? "finish_editing" : "next_plant"));
  setContent("storage", log.hasStorageError ? formatText("cannot_keep") : "");
  setContent("retry", formatText("retry", { count: queue.failedIds.size }));
  getElement("retry").hidden = !queue.failedIds.size;
  getElement("undo").hidden = !undoRemoval;
  getElement("next").disabled = !isEditing && !hasPhotos(plant.id);
  renderPlotChange(plant);
  renderLeaves(plant.leaves, actions);
  renderPendingPhotos(log.getPhotos(plant.id), queue.failedIds, actions);
  renderLog(log.getPlants(session.editedId), plant.id, editPlant);
}

function openPlant(fields) {
  undoRemoval = undefined;
  originalPlot = log.getPlant(fields.editedId)?.plot;
  getElement("plot").value = originalPlot ?? session.plot ?? "";
  getElement("problem").replaceChildren();
  updateSession(fields);
  scrollTo(0, 0);
}

function editPlant(id) {
  openPlant({ editedId: id === session.currentId ? undefined : id });
}

function finishPlant() {
  // After editing, the user returns to the plant that was being photographed.
  openPlant(session.editedId ? { editedId: undefined } : { currentId: createId() });
  getElement("take").focus({ preventScroll: true });
}

function changePlot() {
  const plot = getElement("plot").value.trim();
  if (session.editedId) log.updatePlant(session.editedId, { plot });
  else updateSession({ plot });
}

/** Gives the typed name to a current plant that has no plot. */
function fillMissingPlot() {
  const { id, plot } = getOpenPlant();
  if (!session.editedId && !plot && hasPhotos(id)) log.updatePlant(id, { plot: session.plot });
}

function renamePlot() {
  const { plants, oldPlot, newPlot } = getRenameCandidates(getOpenPlant());
  for (const { id } of plants) log.updatePlant(id, { plot: newPlot });
  if (session.plot === oldPlot) updateSession({ plot: newPlot });
}

const actions = {
  correctLeaf: (leafId, fields) => log.updateLeaf(getOpenId(), leafId, fields),
  removeLeaf(leafId) {
    const { id, leaves } = getOpenPlant();
    const leaf = leaves.find((candidate) => candidate.id === leafId);
    pushUndo(() => log.addLeaf(id, leaf));
    log.removeLeaf(id, leafId);
    getElement("undo").focus({ preventScroll: true });
  },
  removePhoto(photo) {
    pushUndo(() => {
      log.addPhoto(photo);
      queue.process();
    });
    queue.failedIds.delete(photo.id);
    log.removePhoto(photo);
  },
};

function pushUndo(revert) {
  const previous = undoRemoval;
  undoRemoval = () => {
    undoRemoval = previous;
    revert();
  };
}

async function recordPosition(plantId) {
  try {
    const position = await getPosition();
    if (log.getPlant(plantId)) log.updatePlant(plantId, position);
  } catch {
    showProblem("no_place");
    if (location.protocol === "file:") showProblem("place_needs_https");
  }
}

function filterSelection(files) {
  const { maxPhotoCount, maxMegabytes } = settings;
  if (files.length > maxPhotoCount) {
    showProblem("too_many", { count: files.length, most: maxPhotoCount });
    return [];
  }
  return files.filter(({ name, size }) => {
    const isTooLarge = size > maxMegabytes * 1e6;
    if (isTooLarge) showProblem("too_large", { file: name, megabytes: maxMegabytes });
    return !isTooLarge;
  });
}

function addPhotos(files, isSaved) {
  const { id: plantId, plot } = getOpenPlant();
  const time = Date.now();
  const isNewPlant = !session.editedId && !hasPhotos(plantId);
  const recordsPosition = getElement("place").checked;
  undoRemoval = undefined;
  if (isNewPlant) {
    log.updatePlant(plantId, { plot, time, latitude: undefined, longitude: undefined });
  }
  // The device's position applies only to a camera photo of the current plant.
  const needsPosition = !session.editedId && log.getPlant(plantId).latitude === undefined;
  if (recordsPosition && needsPosition && !isSaved) recordPosition(plantId);
  const fields = { plantId, time, isSaved, recordsPosition };
  for (const file of files) log.addPhoto({ id: createId(), file, ...fields });
  queue.process();
  // Otherwise the browser may evict the log when the device is low on space.
  navigator.storage?.persist?.().catch(console.error);
}

async function handleSelection({ target: input }) {
  getElement("problem").replaceChildren();
  const files = filterSelection([...input.files]);
  input.value = "";
  // Android may reload the page while the camera is open, and deliver the photo at once.
  if (!isLogLoaded) await logLoading;
  if (files.length) addPhotos(files, input.id === "files");
  getElement("news").scrollIntoView();
}

function updateHeatmaps() {
  const { id, leaves } = getOpenPlant();
  for (const [index, leaf] of leaves.entries()) {
    queue.updateHeatmap(id, leaf, formatText("leaf", { number: index + 1 }));
  }
}

async function downloadLog() {
  await log.synchronize();
  if (!log.getPlants().length) return;
  downloadBlob(await createLogZip(log), `kcotton-${formatLocalDate(Date.now())}.zip`);
}

function clearLog() {
  if (!confirm(formatText("confirm_clear"))) return;
  openPlant({ currentId: createId(), editedId: undefined });
  queue.failedIds.clear();
  log.clear();
}

async function resumeQueue() {
  await log.synchronize();
  queue.process();
}

async function loadLog() {
  await log.synchronize();
  const lastPlant = log.getPlants().pop();
  session.plot ??= lastPlant?.plot ?? "";
  session.recordsPosition ??= lastPlant?.latitude !== undefined;
  getElement("place").checked = session.recordsPosition && !isGeolocationBlocked();
  isLogLoaded = true;
  queue.process();
  openPlant({ editedId: log.getPlant(session.editedId)?.id });
}

getElement("take").onclick = () => getElement("camera").click();
getElement("choose").onclick = () => getElement("files").click();
getElement("camera").onchange = getElement("files").onchange = handleSelection;
getElement("next").onclick = finishPlant;
getElement("plot").oninput = changePlot;
getElement("plot").onchange = fillMissingPlot;
getElement("move").onclick = () => log.updatePlant(session.currentId, { plot: session.plot });
getElement("rename").onclick = renamePlot;
getElement("place").onchange = ({ target }) => updateSession({ recordsPosition: target.checked });
getElement("place").disabled = isGeolocationBlocked();
getElement("place-note").hidden = !isGeolocationBlocked();
getElement("undo").onclick = () => undoRemoval();
getElement("retry").onclick = () => queue.retry();
getElement("method").onchange = updateHeatmaps;
getElement("download").onclick = downloadLog;
getElement("print").onclick = () => print();
getElement("clear").onclick = clearLog;
addEventListener("online", () => queue.retry());
document.addEventListener("visibilitychange", () => document.hidden || resumeQueue());

// The user may type a plot while the browser is still parsing the embedded model.
if (getElement("plot").value && !session.editedId) session.plot = getElement("plot").value.trim();
queue.load();
const logLoading = loadLog();
if (settings.standalone) registerServiceWorker();

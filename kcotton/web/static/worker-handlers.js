// The functions that the page calls in the worker.
import { compileModel } from "./model.js";
import { overlayHeatmap, overlayLesions } from "./overlay.js";
import { createModelInput, decodePhoto, downscaleByHalving, encodeStoredCopy } from "./photo.js";
import { splitLabel } from "./plant.js";
import { decodeOutputs } from "./scores.js";

let model;
let settings;

export async function loadModel(files, pageSettings) {
  if (!self.OffscreenCanvas) throw new Error("OffscreenCanvas is not supported.");
  settings = pageSettings;
  model = await compileModel(files, settings.outputs);
}

/** Runs the model once, so that the browser optimizes the WebAssembly before the first photo. */
export async function warmUpModel() {
  await model.run(new Float32Array(model.side ** 2 * 3));
}

/** Returns `{label, picture}` for each disease in `text`, from the model's `heatmap` output. */
function createHeatmaps(canvas, heatmap, text) {
  const { task, colors } = settings;
  if (!heatmap || !text || task.healthy.includes(text)) return [];
  const createHeatmap = async (label) => {
    // A multi-label model's heatmap has a channel for each class.
    const isInChannel = (_, index) => task.classes[index % task.classes.length] === label;
    const grid = task.kind === "multi_label" ? heatmap.filter(isInChannel) : heatmap;
    return { label, picture: await overlayHeatmap(canvas, grid, colors) };
  };
  return Promise.all(splitLabel(text, task).map(createHeatmap));
}

/** Returns the leaf record for `file`, or null if it cannot be decoded. */
export async function analyzePhoto(file) {
  const bitmap = await decodePhoto(file);
  if (!bitmap) return null;
  const minSide = Math.max(model.side, settings.draftSide);
  const reduced = downscaleByHalving(bitmap, 2 * minSide);
  bitmap.close();
  const draft = downscaleByHalving(reduced, minSide);
  const outputs = await model.run(createModelInput(draft, model.side));
  const prediction = decodeOutputs(outputs, settings);
  const [picture, heatmaps, lesions] = await Promise.all([
    encodeStoredCopy(reduced),
    createHeatmaps(draft, outputs.heatmap, prediction.label),
    outputs.regions && overlayLesions(draft, outputs.regions),
  ]);
  return { ...prediction, model: settings.modelDigest, picture, heatmaps, lesions };
}

/** Returns the JPEG for the log, or null if `file` cannot be decoded. */
export async function createStoredCopy(file) {
  const bitmap = await decodePhoto(file);
  try {
    return bitmap && (await encodeStoredCopy(bitmap));
  } finally {
    bitmap?.close();
  }
}

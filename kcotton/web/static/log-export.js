// Writes the zip of photos and `log.csv` that `kcotton teach` and `kcotton survey` read.
import { applyCorrection, SOMETHING_ELSE } from "./plant.js";
import { settings, task } from "./settings.js";
import { createZip } from "./zip.js";

function formatCell(value) {
  if (typeof value !== "string") return value ?? "";
  // Escapes formulas, as utils/spreadsheets.py does.
  const text = /^'*[=+\-@\t\r]/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

const formatTimestamp = (time) => new Date(time).toISOString();

/** Returns the user's `label` and `grade` only, so that teaching never learns the model's errors. */
function getCheckedCells(leaf) {
  if (!task.grades.length) return { label: leaf.checked };
  if (leaf.checked === SOMETHING_ELSE) return { label: leaf.checked, grade: null };
  if (task.kind !== "grade_only") return { label: leaf.checked, grade: leaf.checkedGrade };
  return { label: null, grade: leaf.checked && applyCorrection(leaf, task).grade };
}

function createRow(path, plant, leaf) {
  return {
    path,
    ...getCheckedCells(leaf),
    group: plant.id,
    plot: plant.plot,
    time: formatTimestamp(leaf.time ?? plant.time),
    latitude: plant.latitude,
    longitude: plant.longitude,
    answer: leaf.picture ? (leaf.label ?? "not_sure") : "",
    ...(task.grades.length && { answer_grade: leaf.grade, expected_grade: leaf.expectedGrade }),
    confidence: leaf.confidence,
    severity: leaf.severity,
    saved: formatTimestamp(plant.saved),
    model: leaf.model,
    reason: settings.reasons.find(({ key }) => key === leaf.reason)?.sentence,
  };
}

/** Returns the zip of `log`. A pending photo is included unchanged, with an empty `answer`. */
export function createLogZip(log) {
  const files = [];
  const rows = [];
  for (const plant of log.getPlants()) {
    for (const [index, leaf] of [...plant.leaves, ...log.getPhotos(plant.id)].entries()) {
      const suffix = leaf.file?.name.match(/\.[a-z]{3,4}$/i)?.[0] ?? ".jpg";
      const path = `photos/${plant.id}-${index + 1}${suffix}`;
      files.push([path, leaf.picture ?? leaf.file]);
      rows.push(createRow(path, plant, leaf));
    }
  }
  const lines = [Object.keys(rows[0]), ...rows.map((row) => Object.values(row).map(formatCell))];
  // Excel needs the byte order mark to detect UTF-8.
  return createZip([["log.csv", new Blob([`\ufeff${lines.join("\n")}\n`])], ...files]);
}

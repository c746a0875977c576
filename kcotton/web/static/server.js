// Analyzes photos on the kcotton server that served the page.
import { getElement } from "./dom.js";
import { computeConfidence } from "./scores.js";
import { settings, task } from "./settings.js";
import { applyTimeout } from "./timeout.js";
import { WorkerClient } from "./worker-client.js";

const TIMEOUT_SECONDS = 30;
const SCORECAM_TIMEOUT_SECONDS = 300;
const MIN_UPLOAD_BYTES_PER_SECOND = 100_000;

// `fetch` rejects a relative URL if the page's URL contains credentials.
const resolveUrl = (path) => new URL(path, location.origin + location.pathname);

const decodePicture = ({ label, picture }) => ({ label, picture: decodeDataUrl(picture) });

function decodeDataUrl(url) {
  if (!url) return null;
  const bytes = Uint8Array.from(atob(url.split(",")[1]), (character) => character.charCodeAt(0));
  return new Blob([bytes], { type: "image/jpeg" });
}

async function postPhoto(file, method, signal) {
  const body = new FormData();
  body.append("photos", file);
  body.append("method", method);
  body.append("pictures", "true");
  const response = await fetch(resolveUrl("api/predict"), { method: "POST", body, signal });
  if (!response.ok) throw new Error(`The server responded with status ${response.status}.`);
  return (await response.json()).photos[0];
}

function requestPrediction(file) {
  const method = getElement("method").value;
  const timeoutSeconds =
    (method === "scorecam" ? SCORECAM_TIMEOUT_SECONDS : TIMEOUT_SECONDS) +
    file.size / MIN_UPLOAD_BYTES_PER_SECOND;
  const controller = new AbortController();
  const request = postPhoto(file, method, controller.signal);
  return applyTimeout(request, timeoutSeconds).finally(() => controller.abort());
}

export class ServerAnalyzer {
  #worker = new WorkerClient(resolveUrl("static/worker.js"));

  async load() {}

  /** Returns the leaf record for `file`, or null if it is not a readable photo. */
  async analyze(file) {
    const [prediction, storedCopy] = await Promise.all([
      requestPrediction(file),
      this.#worker.call("createStoredCopy", file).catch(console.error),
    ]);
    if (!prediction.picture) return null;
    const grade = task.grades.find(
      (entry) => (task.hasNumericGrades ? entry.value : entry.grade) === prediction.grade,
    )?.grade;
    const probabilities =
      task.kind === "grade_only"
        ? task.grades.map((entry) => prediction.grade_probabilities[entry.grade])
        : task.classes.map((label) => prediction.probabilities[label]);
    return {
      label: prediction.label,
      confidence: prediction.label && computeConfidence(prediction.label, probabilities, task),
      grade,
      expectedGrade: prediction.expected_grade,
      reason: settings.reasons.find(({ sentence }) => sentence === prediction.reason).key,
      // The server's picture is smaller, but it covers formats that the browser cannot decode.
      picture: storedCopy ?? decodeDataUrl(prediction.picture),
      heatmaps: prediction.heatmaps.map(decodePicture),
      severity: prediction.severity,
      lesions: decodeDataUrl(prediction.lesions),
      similar: prediction.similar.map(decodePicture),
    };
  }
}

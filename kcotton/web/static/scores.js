// Decodes a model's outputs, which tasks/scores.py and inference/named_outputs.py describe. This
// is the only JavaScript decoder.
import { GRADE_PREFIX, joinLabels, splitLabel } from "./plant.js";

const sum = (values) => values.reduce((total, value) => total + value, 0);

/**
 * Returns the probability of the answer `label`: with several diseases, that of the least likely.
 * `probabilities` are those of the classes or, if `task` has none, of the grades.
 */
export function computeConfidence(label, probabilities, task) {
  if (task.kind === "grade_only") {
    return probabilities[task.grades.findIndex(({ grade }) => GRADE_PREFIX + grade === label)];
  }
  const indices = splitLabel(label, task).map((name) => task.classes.indexOf(name));
  if (indices.includes(-1)) return 1 - Math.max(...probabilities);
  return Math.min(...indices.map((index) => probabilities[index]));
}

/** Returns the median `grade` and the `expectedGrade`, or nothing without `probabilities`. */
function decodeGrade(probabilities, { grades }) {
  if (!probabilities) return {};
  return {
    grade: grades.find((_, index) => sum(probabilities.slice(index + 1)) <= 0.5).grade,
    expectedGrade: sum(grades.map(({ value }, index) => value * probabilities[index])),
  };
}

function decodeLabel(probabilities, grade, task) {
  const { kind, classes, thresholds } = task;
  if (kind === "grade_only") return GRADE_PREFIX + grade;
  if (kind === "single_label") return classes[probabilities.indexOf(Math.max(...probabilities))];
  const diseases = classes.filter((_, index) => probabilities[index] >= thresholds[index]);
  return joinLabels(diseases, task);
}

/**
 * Returns a leaf's `{label, confidence, grade, expectedGrade, reason, severity}`. `label` is null
 * if the model abstains. `severity` is null if it was not measured, and undefined if the model has
 * no such output.
 */
export function decodeOutputs(outputs, { task, reasons }) {
  const { scores, severity, grade_probabilities: gradeProbabilities } = outputs;
  const measurement = { severity: severity?.[0] < 0 ? null : severity?.[0] };
  const [notSure] = outputs.not_sure ?? scores.slice(-1);
  const getDistance = ({ score }) => Math.abs(score - notSure);
  const [reason] = [...reasons].sort((first, second) => getDistance(first) - getDistance(second));
  if (reason.key) return { label: null, reason: reason.key, ...measurement };
  const probabilities = scores?.slice(0, -1) ?? outputs.probabilities ?? gradeProbabilities;
  const grading = decodeGrade(gradeProbabilities, task);
  const label = decodeLabel(probabilities, grading.grade, task);
  const confidence = computeConfidence(label, probabilities, task);
  return { label, confidence, ...grading, ...measurement };
}

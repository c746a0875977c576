// Converts a leaf's or a plant's diagnosis to display text. Every view uses these functions.
import {
  applyCorrection,
  computeMeanGrade,
  diagnosePlant,
  GRADE_PREFIX,
  SEPARATOR,
  splitLabel,
} from "./plant.js";
import { findClass, formatText, settings, task } from "./settings.js";

export const isMeasured = (leaf) => typeof leaf.severity === "number";

/** Returns the wording entries of the labels in the text `label`, and then that of `grade`. */
function findEntries(label, grade) {
  const gradeLabels = grade && task.kind !== "grade_only" ? [GRADE_PREFIX + grade] : [];
  return [...splitLabel(label, task), ...gradeLabels].map(findClass);
}

const joinNames = (entries) => entries.map(({ name }) => name).join(" · ");

/** Returns the display name of a photo's canonical `text`, such as "miner; rust; grade 2". */
export function formatAnnotation(text) {
  const getSuffix = ({ grade }) => `${SEPARATOR}${GRADE_PREFIX}${grade}`;
  const entry = task.grades.find((candidate) => text.endsWith(getSuffix(candidate)));
  const label = entry ? text.slice(0, -getSuffix(entry).length) : text;
  return joinNames(findEntries(label, entry?.grade));
}

/**
 * Returns `{name, status, detail, advice, labelNames, grades}`. `status` is "healthy", "diseased"
 * or "undecided". `labelNames` has the display name of each label, and `grades` each leaf's grade.
 */
function describeDiagnosis({ label, reason, grade, grades = grade ? [grade] : [] }) {
  if (label) {
    const entries = findEntries(label, grade);
    const advice = entries.map((entry) => entry.advice).filter(Boolean);
    return {
      name: joinNames(entries),
      status: task.healthy.includes(label) ? "healthy" : "diseased",
      advice: advice.join("\n"),
      labelNames: findEntries(label).map(({ name }) => name),
      grades,
    };
  }
  if (reason === "something_else") {
    const detail = formatText("something_else_advice");
    return { name: formatText("something_else"), status: "undecided", detail };
  }
  return { name: formatText("not_sure"), status: "undecided", detail: formatText(reason) };
}

function formatConfidence(confidence) {
  const [key] = settings.confidence.find(([, threshold]) => confidence >= threshold);
  // No model is certain, so rounding must not give 100%.
  return formatText(key, { percent: `${Math.min(99, Math.round(100 * confidence))}%` });
}

function formatSeverity(leaves) {
  const measured = leaves.filter(isMeasured);
  if (!measured.length) {
    // The advice for these reasons already explains the missing number.
    const hasNoLeaf = ({ severity, reason }) =>
      severity === null && !["unfamiliar", "too_far"].includes(reason);
    return leaves.some(hasNoLeaf) ? formatText("no_severity") : "";
  }
  const mean = measured.reduce((sum, leaf) => sum + leaf.severity, 0) / measured.length;
  const percent = `${(100 * mean).toFixed(1)}%`;
  return formatText(measured.length > 1 ? "mean_severity" : "severity", { percent });
}

/** Returns the mean over `answers` of each one's mean grade, or "" unless grades are numbers. */
function formatMeanGrade(answers) {
  const graded = answers.filter(({ grades }) => grades?.length);
  if (!task.hasNumericGrades || !graded.length) return "";
  const sum = graded.reduce((total, { grades }) => total + computeMeanGrade(grades, task), 0);
  return formatText("mean_grade", { grade: (sum / graded.length).toFixed(1) });
}

/** Returns the fields of `describeDiagnosis`, and `severity`. */
export function describeLeaf(leaf) {
  const answer = describeDiagnosis(applyCorrection(leaf, task));
  answer.detail ??= leaf.checked ? formatText("checked") : formatConfidence(leaf.confidence);
  return { ...answer, severity: formatSeverity([leaf]) };
}

/** Returns the same fields as `describeLeaf`, for all the `leaves` of a plant. */
export function describePlant(leaves) {
  if (!leaves.length) return { name: formatText("no_answer"), status: "undecided" };
  if (leaves.length === 1) return describeLeaf(leaves[0]);
  const answer = describeDiagnosis(diagnosePlant(leaves, task));
  if (answer.grades?.length > 1) answer.detail = formatMeanGrade([answer]);
  return { ...answer, severity: formatSeverity(leaves) };
}

/** Returns `{headline, status, counts, meanGrade}` for the plant `answers` of one plot. */
export function describePlot(answers) {
  const counts = new Map();
  // A plant with two diseases counts for each.
  for (const name of answers.flatMap((answer) => answer.labelNames ?? [answer.name])) {
    counts.set(name, (counts.get(name) ?? 0) + 1);
  }
  const tally = {
    counts: [...counts].sort((first, second) => second[1] - first[1]),
    meanGrade: formatMeanGrade(answers),
  };
  if (!task.healthy.length) return { ...tally, status: "undecided" };
  const countStatus = (expected) => answers.filter(({ status }) => status === expected).length;
  const total = answers.length;
  const status = countStatus("diseased")
    ? "diseased"
    : countStatus("healthy") > total / 2
      ? "healthy"
      : "undecided";
  const headline = formatText(`plot_${status}`, { count: countStatus(status), total });
  return { ...tally, status, headline };
}

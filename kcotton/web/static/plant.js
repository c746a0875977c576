// A plant's diagnosis from its leaves. A leaf's `label` is the text of Python's `Prediction.label`.

// kcotton's tables read this as "no label".
export const SOMETHING_ELSE = "?";

// These two equal the constants in datasets/label_schema.py.
export const SEPARATOR = "; ";
export const GRADE_PREFIX = "grade ";

const NO_EVIDENCE_REASONS = ["unfamiliar", "too_far"];
const WEIGHTS = { ambiguous: 2 };

/** Returns the separate labels of the text `label`. `task` is `settings.task`. */
export const splitLabel = (label, task) =>
  task.kind === "multi_label" ? label.split(SEPARATOR) : [label];

/** Returns the text of the diseases `labels` of a multi-label `task`, in the model's order. */
export const joinLabels = (labels, task) =>
  task.classes.filter((label) => labels.includes(label)).join(SEPARATOR) || task.healthy[0];

export function computeMeanGrade(grades, task) {
  const values = grades.map((name) => task.grades.find(({ grade }) => grade === name).value);
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

/** Returns `{label, grade, confidence, reason}`: the officer's where given, else the model's. */
export function applyCorrection(leaf, task) {
  if (leaf.checked === SOMETHING_ELSE) return { label: null, reason: "something_else" };
  if (!leaf.checked) return { ...leaf, grade: leaf.checkedGrade || leaf.grade };
  const corrected = { label: leaf.checked, confidence: 1 };
  if (task.kind === "grade_only") {
    return { ...corrected, grade: leaf.checked.slice(GRADE_PREFIX.length) };
  }
  // The model's grade is void if it mistook a healthy leaf for a diseased one, or the reverse.
  const keepsGrade = task.healthy.includes(leaf.checked) === task.healthy.includes(leaf.label);
  return { ...corrected, grade: leaf.checkedGrade || (keepsGrade ? leaf.grade : null) };
}

/** Returns whether the answered `leaves`, which are all healthy, outweigh the declined ones. */
function isHealthy(leaves) {
  const reasons = leaves.filter((leaf) => !leaf.label).map((leaf) => leaf.reason);
  const declinedWeight = reasons.reduce((sum, reason) => sum + (WEIGHTS[reason] ?? 1), 0);
  return leaves.length - reasons.length > declinedWeight && !reasons.includes("something_else");
}

/** Returns the grade nearest to the mean of `grades`. It is healthy only if all of them are. */
function selectGrade(grades, task) {
  if (!grades.length) return null;
  const mean = computeMeanGrade(grades, task);
  const getDistance = ({ value }) => Math.abs(value - mean);
  return task.grades
    .filter(({ grade, healthy }) => !healthy || grades.every((name) => name === grade))
    .reduce((best, entry) => (getDistance(entry) <= getDistance(best) ? entry : best)).grade;
}

function selectLabel(leaves, grade, task) {
  const { kind, healthy } = task;
  const answers = leaves.map(({ label }) => label).filter(Boolean);
  if (!answers.length) return null;
  if (answers.every((label) => healthy.includes(label)) && !isHealthy(leaves)) return null;
  if (kind === "grade_only") return GRADE_PREFIX + grade;
  if (kind === "multi_label") return joinLabels(answers.join(SEPARATOR).split(SEPARATOR), task);
  const evidence = new Map();
  for (const { label, confidence } of leaves) {
    if (label) evidence.set(label, (evidence.get(label) ?? 0) + confidence);
  }
  const ranked = [...evidence.keys()].sort((one, other) => evidence.get(other) - evidence.get(one));
  const label = ranked.find((candidate) => !healthy.includes(candidate)) ?? ranked[0];
  const agreeingCount = answers.filter((answer) => answer === label).length;
  return healthy.length || 2 * agreeingCount > leaves.length ? label : null;
}

function selectReason(leaves) {
  const reasons = new Set(leaves.map((leaf) => leaf.reason));
  if (reasons.has("something_else")) return "something_else";
  return (reasons.size === 1 && leaves[0].reason) || "undecided";
}

/**
 * Mirrors `combine_predictions` in inference/plant.py. Returns `{label, reason}`, of which one is
 * null; `reason` is a wording key. With a label come `grade` and the leaves' `grades`. Leaves with
 * neither a label nor a reason are ignored.
 */
export function diagnosePlant(allLeaves, task) {
  const examined = allLeaves
    .map((leaf) => applyCorrection(leaf, task))
    .filter((leaf) => leaf.label || leaf.reason);
  const leaves = examined.filter((leaf) => !NO_EVIDENCE_REASONS.includes(leaf.reason));
  const grades = leaves.filter((leaf) => leaf.label && leaf.grade).map((leaf) => leaf.grade);
  const grade = selectGrade(grades, task);
  const label = selectLabel(leaves, grade, task);
  if (label) return { label, reason: null, grade, grades };
  return { label: null, reason: selectReason(leaves.length ? leaves : examined.slice(-1)) };
}

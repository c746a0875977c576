// Renders the controls with which the officer confirms or corrects a leaf's labels and grade.
import { createElement } from "./dom.js";
import { GRADE_PREFIX, joinLabels, SOMETHING_ELSE, splitLabel } from "./plant.js";
import { findClass, formatText, isolateText, task } from "./settings.js";

const createOption = (label, value) =>
  new Option(formatText("it_is", { name: findClass(label).name }), value);

function createSelect(id, textKey, value, options, onChange) {
  const select = createElement(
    "select",
    { id, onchange: () => onChange(select.value) },
    new Option(formatText("unchecked"), ""),
    ...options,
  );
  select.value = value ?? "";
  return createElement("label", {}, formatText(textKey), select);
}

function createLabelSelect(leaf, onChange) {
  const labels =
    task.kind === "grade_only"
      ? task.grades.map(({ grade }) => GRADE_PREFIX + grade)
      : task.classes;
  const options = labels.map((label) => createOption(label, label));
  options.push(new Option(formatText("something_else"), SOMETHING_ELSE));
  return createSelect(`check-${leaf.id}`, "is_it_right", leaf.checked, options, onChange);
}

/** Diseases combine. "Healthy" and "Something else" each exclude every other checkbox. */
function createLabelCheckboxes(leaf, onChange) {
  const checkedLabels = leaf.checked ? splitLabel(leaf.checked, task) : [];
  const toggleLabel = (label, isChecked) => {
    if (!task.classes.includes(label)) return onChange(isChecked ? label : "");
    const diseases = task.classes.filter((name) =>
      name === label ? isChecked : checkedLabels.includes(name),
    );
    onChange(diseases.length ? joinLabels(diseases, task) : "");
  };
  const items = [...task.classes, ...task.healthy, SOMETHING_ELSE].map((label, index) => {
    const input = createElement("input", {
      id: `check-${leaf.id}-${index}`,
      type: "checkbox",
      checked: checkedLabels.includes(label),
      onchange: () => toggleLabel(label, input.checked),
    });
    const name = label === SOMETHING_ELSE ? formatText("something_else") : findClass(label).name;
    return createElement("label", { className: "tick" }, input, isolateText(name));
  });
  const legend = createElement("legend", {}, formatText("tick_labels"));
  return createElement("fieldset", {}, legend, ...items);
}

/** Returns the controls for `leaf`. `onChange` receives the fields of the leaf that changed. */
export function createCorrectionControls(leaf, onChange) {
  const createLabelControl =
    task.kind === "multi_label" ? createLabelCheckboxes : createLabelSelect;
  const controls = [createLabelControl(leaf, (checked) => onChange({ checked }))];
  if (task.grades.length && task.kind !== "grade_only" && leaf.checked !== SOMETHING_ELSE) {
    const options = task.grades.map(({ grade }) => createOption(GRADE_PREFIX + grade, grade));
    const setGrade = (checkedGrade) => onChange({ checkedGrade });
    controls.push(
      createSelect(`grade-${leaf.id}`, "is_grade_right", leaf.checkedGrade, options, setGrade),
    );
  }
  return controls;
}

// The forms that add, rename and merge classes.
import { createButton, createParagraph, getElement } from "./dom.js";
import { runAction } from "./review-actions.js";
import { getJson } from "./review-api.js";

const checkName = (name) => getJson("classes/check", { name });

export function clearOffers() {
  for (const feedback of document.querySelectorAll(".feedback")) feedback.replaceChildren();
}

/**
 * Submits `form` to `handleSubmit(text)`, which either acts or returns an offer,
 * `{question, options: [[title, action]]}`. The field keeps its text and focus until one succeeds.
 */
function bindForm(form, handleSubmit) {
  const [input, feedback] = [form.querySelector("input"), form.querySelector(".feedback")];

  function showFeedback(message, options = []) {
    const buttons = options.map(([title, action]) => createButton(() => runStep(action), title));
    feedback.replaceChildren(createParagraph(message, "problem"), ...buttons);
    // Otherwise the next letters typed would be read as shortcuts.
    input.focus();
    feedback.scrollIntoView({ block: "nearest" });
  }

  async function applyStep(action) {
    const offer = await action();
    if (offer) return showFeedback(offer.question, offer.options);
    input.value = "";
    feedback.replaceChildren();
    document.activeElement.blur();
    scrollTo(0, 0);
  }

  const runStep = (action) => runAction(() => applyStep(action), { onError: showFeedback });
  form.oninput = () => feedback.replaceChildren();
  form.onsubmit = (event) => {
    event.preventDefault();
    input.focus();
    runStep(() => handleSubmit(input.value));
  };
}

/** `selectClass(name)` labels the current photo; `renameClass(old, new, merge)` edits the table. */
export function bindClassForms(selectClass, renameClass) {
  bindForm(getElement("new-class"), async (text) => {
    const { name, exists, similar } = await checkName(text);
    if (exists || !similar) return selectClass(name);
    const renameAndSelect = () => renameClass(similar, name, false).then(() => selectClass(name));
    return {
      question: `There is already a class “${similar}”. Is “${name}” the same?`,
      options: [
        [`Yes: use “${similar}”`, () => selectClass(similar)],
        [`Yes: rename it to “${name}”`, renameAndSelect],
        ["No: keep both", () => selectClass(name)],
      ],
    };
  });

  bindForm(getElement("rename-class"), async (text) => {
    const oldName = getElement("old-name").value;
    const { name, exists } = await checkName(text);
    if (!exists) return renameClass(oldName, name, false);
    // The two names differ only in case or punctuation.
    if (name === oldName) return renameClass(oldName, text.trim(), false);
    return {
      question: `“${name}” is already a class. Merging gives it every photo of “${oldName}”.`,
      options: [
        [`Merge “${oldName}” into “${name}”`, () => renameClass(oldName, name, true)],
        ["Cancel", () => {}],
      ],
    };
  });
}

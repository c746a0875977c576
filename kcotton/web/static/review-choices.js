// The buttons for classes and grades, and the selection that is not saved yet.
import { createElement, getElement } from "./dom.js";
import { DOUBLE_TAP_MS, isBusy, runAction } from "./review-actions.js";

// S, U and Z are taken by skip, undo and zoom.
const CLASS_KEYS = "1234567890abcdefghijklmnopqrtvwxy";
const DIGIT_KEYS = CLASS_KEYS.slice(0, 10);
const LETTER_KEYS = CLASS_KEYS.slice(10);

export class Choices {
  #decide;
  #state;
  #card;
  #isEnabled = false;
  #labels = new Set();
  #grade = null;
  #lastToggle = { text: null, time: 0 };

  /** `decide(label, grade)` saves a decision on the current photo. */
  constructor(decide) {
    this.#decide = decide;
    getElement("save").onclick = () =>
      runAction(() => decide([...this.#labels].join("; "), this.#grade));
  }

  /** Whether a decision can have several parts, so that one key press cannot save it. */
  get #needsSaveButton() {
    const { multi_label: isMultiLabel, classes, grades } = this.#state;
    return isMultiLabel || (classes.length > 0 && grades.length > 0);
  }

  /** Shows the buttons for `card`. A new card starts from its saved decision, if it has one. */
  show(state, card, isEnabled) {
    if (card?.id !== this.#card?.id || card?.version !== this.#card?.version) {
      this.#labels = new Set(card?.decision?.labels);
      this.#grade = card?.decision?.grade ?? null;
    } else {
      // Deselect the classes that have been renamed or merged since the last call.
      const names = new Set(state.classes.map(({ name }) => name));
      for (const { name } of this.#state?.classes ?? []) {
        if (!names.has(name)) this.#labels.delete(name);
      }
    }
    [this.#state, this.#card, this.#isEnabled] = [state, card, isEnabled];
    this.#render();
  }

  /** Saves `name` as the decision, or adds it to the selection if that needs the Save button. */
  async selectClass(name) {
    if (!this.#needsSaveButton) return this.#decide(name, null);
    const { multi_label: isMultiLabel, healthy_name: healthyName } = this.#state;
    if (!isMultiLabel || name === healthyName) this.#labels.clear();
    this.#labels.delete(healthyName);
    this.#labels.add(name);
    this.#render();
  }

  #handleClick({ text, label = null, grade = null }, time) {
    if (!this.#needsSaveButton) return runAction(() => this.#decide(label, grade));
    const isRepeat = text === this.#lastToggle.text && time - this.#lastToggle.time < DOUBLE_TAP_MS;
    if (isBusy() || isRepeat) return;
    this.#lastToggle = { text, time };
    if (grade !== null) this.#grade = this.#grade === grade ? null : grade;
    else if (!this.#labels.delete(label)) return this.selectClass(label);
    this.#render();
  }

  #render() {
    const { classes, grades } = this.#state;
    // A new class is selected before the server knows it, and has no key until then.
    const unsavedNames = [...this.#labels].filter(
      (label) => !classes.some(({ name }) => name === label),
    );
    const classKeys = grades.length ? LETTER_KEYS : CLASS_KEYS;
    this.#renderGroup(
      getElement("classes"),
      [...classes, ...unsavedNames.map((name) => ({ name }))].map(({ name, count, key_index }) => ({
        key: classKeys[key_index],
        text: name,
        label: name,
        count,
        isSelected: this.#labels.has(name),
      })),
    );
    const areGradesDigits = grades.every(([name]) => /^\d$/.test(name));
    this.#renderGroup(
      getElement("grades"),
      grades.map(([name, count], index) => ({
        key: areGradesDigits ? name : DIGIT_KEYS[index],
        text: `grade ${name}`,
        grade: name,
        count,
        isSelected: this.#grade === name,
      })),
    );
    const save = getElement("save");
    save.hidden = !this.#needsSaveButton;
    save.disabled = !this.#isEnabled || this.#labels.size === 0;
    save.firstChild.textContent = grades.length && !this.#grade ? "Save with no grade" : "Save";
  }

  #renderGroup(group, choices) {
    const focusedIndex = [...group.children].indexOf(document.activeElement);
    const highlightedText = this.#card?.decision ? this.#card.decision.text : this.#card?.guess;
    const buttons = choices.map((choice) =>
      createElement(
        "button",
        {
          className: !this.#needsSaveButton && choice.text === highlightedText ? "main" : "",
          ariaPressed: this.#needsSaveButton ? String(choice.isSelected) : null,
          ariaKeyShortcuts: choice.key ?? null,
          disabled: !this.#isEnabled,
          onclick: (event) => this.#handleClick(choice, event.timeStamp),
        },
        choice.key ? createElement("kbd", {}, choice.key.toUpperCase()) : "",
        createElement("span", {}, choice.text),
        createElement("small", { title: "Photos with this label so far" }, choice.count || ""),
      ),
    );
    group.replaceChildren(...buttons);
    buttons[focusedIndex]?.focus({ preventScroll: true });
  }
}

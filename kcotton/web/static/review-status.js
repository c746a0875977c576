// The labelling page's text: queues, the current photo, the last decision and progress.
import { createElement, getElement } from "./dom.js";
import { getThumbnailUrl } from "./review-api.js";

export const QUEUE_TITLES = { new: "New photos", doubts: "Doubted labels", skipped: "Skipped" };

function setText(id, text) {
  getElement(id).textContent = text;
}

export function showQueues({ queue, remaining }, isGalleryOpen) {
  for (const [name, title] of Object.entries(QUEUE_TITLES)) {
    const button = getElement(`queue-${name}`);
    button.textContent = `${title} (${remaining[name]})`;
    button.ariaPressed = String(name === queue && !isGalleryOpen);
    button.hidden = name === "doubts" && name !== queue && !remaining[name];
  }
  getElement("open-gallery").ariaPressed = String(isGalleryOpen);
}

function formatHeading(card) {
  if (!card) return "Nothing is left here.";
  if (card.decision && !card.decision.is_skipped) return `Labelled ${card.decision.text}`;
  if (!card.guess) return "Which label is right?";
  const confidence = card.confidence ? ` (${Math.round(100 * card.confidence)}%)` : "";
  return `The model's guess: ${card.guess}${confidence}`;
}

export function showCard(card, { plots }) {
  const plot = plots.find(({ name }) => name === card?.plot);
  const notes = [
    card?.labels.length && `The dataset has it as ${card.labels.join(" and ")}.`,
    card?.decision?.is_skipped && "It was skipped.",
    plot && `${formatPlot(plot)}.`,
  ];
  const copies = card?.copies > 1 ? `One decision covers all ${card.copies} copies: ` : "";
  setText("guess", formatHeading(card));
  setText("now", notes.filter(Boolean).join(" "));
  setText("files", card ? copies + card.files.join(", ") : "");
}

export function showLastDecision({ last_decision: decision }) {
  const replaced = decision?.replaced_text ? ` (was ${decision.replaced_text})` : "";
  setText("last-text", decision ? `Last: ${decision.text}${replaced}` : "Nothing to undo.");
  const image = getElement("last-photo");
  image.hidden = getElement("last").disabled = !decision?.card;
  image.onerror = () => (image.hidden = true);
  if (decision?.card) image.src = getThumbnailUrl(decision.card.id);
  getElement("undo").disabled = !decision;
}

function formatPlot({ name, labeled_count: labeledCount, target_count: targetCount }) {
  const suffix = labeledCount >= targetCount ? ", enough" : "";
  return `${name}: ${labeledCount} of ${targetCount} labelled${suffix}`;
}

export function showProgress(state) {
  let text = `${state.labeled_count} labelled.`;
  if (state.recent_guesses) {
    text +=
      ` The model guessed ${state.recent_correct} of the last ${state.recent_guesses} right.` +
      " It asks about the hardest photos, so this is not its accuracy in the field.";
  }
  setText("progress", text);
  setText("saved", `Each decision is saved at once in ${state.table}. ${state.next_step}`);
  const plotRows = state.plots.map((plot) => {
    const bar = createElement("progress", { max: plot.target_count, value: plot.labeled_count });
    return createElement("label", {}, formatPlot(plot), bar);
  });
  getElement("plots").replaceChildren(...plotRows);
}

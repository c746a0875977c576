// The labelling page's entry point. The server holds the state, and returns it after each action.
import { getElement } from "./dom.js";
import { runAction, showProblem } from "./review-actions.js";
import { getJson, postJson } from "./review-api.js";
import { Choices } from "./review-choices.js";
import { bindClassForms, clearOffers } from "./review-classes.js";
import { bindGallery, showGallery } from "./review-gallery.js";
import { showPhoto } from "./review-photo.js";
import * as status from "./review-status.js";

const BUTTON_ID_BY_KEY = { s: "skip", u: "undo", z: "zoom", escape: "keep" };

let state;
// The photo that is open in place of the queue's first: from the gallery, or after a conflict.
let editedCard = null;
let isGalleryOpen = false;

const choices = new Choices(decide);
const getCurrentCard = () => editedCard ?? state.cards[0];

async function render() {
  const card = getCurrentCard();
  const showsGallery = isGalleryOpen && !editedCard;
  // The text and buttons change in the same frame as the photo, so that they never disagree.
  const isPhotoVisible = await showPhoto(showsGallery ? null : card, state.cards);
  for (const element of document.querySelectorAll(".labelling")) element.hidden = showsGallery;
  getElement("gallery").hidden = !showsGallery;
  status.showQueues(state, isGalleryOpen);
  status.showCard(card, state);
  status.showLastDecision(state);
  status.showProgress(state);
  choices.show(state, card, isPhotoVisible);
  getElement("keep").hidden = !editedCard;
  getElement("skip").hidden = Boolean(editedCard);
  getElement("skip").disabled = !card;
  getElement("zoom").disabled = !isPhotoVisible;
  getElement("new-class").hidden = !state.classes.length || !isPhotoVisible;
  clearOffers();
  scrollTo(0, 0);
  if (showsGallery) await showGallery(state);
}

const fetchState = (queue = state?.queue) => getJson("state", { queue });

async function openView({ queue, gallery = isGalleryOpen, card = null } = {}) {
  state = await fetchState(queue);
  [isGalleryOpen, editedCard] = [gallery, card];
  await render();
}

const openPhoto = async (id) => openView({ card: await getJson(`card/${id}`) });

/** Posts a change. After a conflict, opens the photo as it is now and rethrows the error. */
async function postChange(path, body) {
  try {
    state = await postJson(path, { ...body, queue: state.queue });
  } catch (error) {
    if (error.isConflict) await openView({ card: error.card });
    throw error;
  }
}

async function decide(label, grade) {
  const { id, version } = getCurrentCard();
  await postChange("decide", { id, version, label, grade });
  editedCard = null;
  await render();
}

async function undoDecision() {
  const { id, text } = state.last_decision;
  await postChange("undo", { decision_id: id });
  editedCard = null;
  await render();
  getElement("last-text").prepend(`Undid “${text}”. `);
}

async function renameClass(oldName, newName, merge) {
  await postChange("classes/rename", { old_name: oldName, new_name: newName, merge });
  editedCard &&= await getJson(`card/${editedCard.id}`);
  await render();
}

function handleKeyDown(event) {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (hasModifier || event.target.closest("form, select")) return;
  const key = event.key.toLowerCase();
  const choice = [...document.querySelectorAll("[aria-keyshortcuts]")].find(
    (button) => button.ariaKeyShortcuts === key,
  );
  // Enter saves even while a choice has the focus. Space still toggles that choice.
  const isSave = key === "enter" && !event.target.matches("button:not(#choices *)");
  const button = isSave ? getElement("save") : (choice ?? getElement(BUTTON_ID_BY_KEY[key]));
  const hasShortcut = button && !button.closest("[hidden]");
  // A held Enter would click the focused button repeatedly.
  if (hasShortcut || (event.repeat && key === "enter")) event.preventDefault();
  if (!hasShortcut || event.repeat) return;
  // Otherwise Enter would press the last button that was clicked, such as Undo.
  if (choice && !getElement("save").hidden) choice.focus();
  button.click();
}

const actionsByButtonId = {
  skip: () => decide(null, null),
  undo: undoDecision,
  keep: () => openView(),
  retry: () => openView({ card: editedCard }),
  last: () => openPhoto(state.last_decision.card.id),
  "open-gallery": () => openView({ gallery: true }),
};
for (const queue of Object.keys(status.QUEUE_TITLES)) {
  actionsByButtonId[`queue-${queue}`] = () => openView({ queue, gallery: false });
}
for (const [id, action] of Object.entries(actionsByButtonId)) {
  getElement(id).onclick = () => runAction(action);
}
bindGallery(openPhoto, showProblem);
bindClassForms((name) => choices.selectClass(name), renameClass);
document.onkeydown = handleKeyDown;

runAction(openView, { minDurationMs: 0 });

// The gallery of labelled and skipped photos.
import { createButton, createElement, getElement } from "./dom.js";
import { runAction } from "./review-actions.js";
import { getJson, getThumbnailUrl } from "./review-api.js";

const PAGE_SIZE = 48;
const [statusFilter, classFilter, gradeFilter] = ["status", "class", "grade"].map((name) =>
  getElement(`filter-${name}`),
);

let offset = 0;
let loadCount = 0;
let openPhoto;

/** Replaces the `[text, value]` options of `element`, and keeps its value if that remains. */
function setOptions(element, options) {
  const selected = element.value;
  element.replaceChildren(
    ...options.map(([text, value]) => new Option(text, value, false, value === selected)),
  );
}

function createThumbnail({ id, decision, files }) {
  const image = createElement("img", { src: getThumbnailUrl(id), alt: "", loading: "lazy" });
  image.onerror = () => image.replaceWith(createElement("span", {}, `Cannot show ${files[0]}`));
  const caption = createElement("span", {}, decision.is_skipped ? "skipped" : decision.text);
  const button = createButton(() => runAction(() => openPhoto(id)), image, caption);
  button.title = files[0] ?? "";
  button.dataset.id = id;
  return button;
}

async function loadPage() {
  const loadIndex = ++loadCount;
  const isSkipped = statusFilter.value === "skipped";
  classFilter.disabled = gradeFilter.disabled = isSkipped;
  const thumbnails = getElement("thumbnails");
  thumbnails.ariaBusy = "true";
  const { cards, total_count: totalCount } = await getJson("gallery", {
    status: statusFilter.value,
    class_name: !isSkipped && classFilter.value,
    grade: !isSkipped && gradeFilter.value,
    offset,
    limit: PAGE_SIZE,
  }).finally(() => {
    if (loadIndex === loadCount) thumbnails.ariaBusy = "false";
  });
  if (loadIndex !== loadCount) return;
  if (offset && !cards.length) return goToOffset(Math.max(0, offset - PAGE_SIZE));
  thumbnails.replaceChildren(...cards.map(createThumbnail));
  getElement("gallery-count").textContent = cards.length
    ? `${offset + 1} to ${offset + cards.length} of ${totalCount}, newest first. Open one to change it.`
    : "No photos here.";
  getElement("newer").hidden = offset === 0;
  getElement("older").hidden = offset + cards.length >= totalCount;
}

function goToOffset(value) {
  offset = value;
  getElement("gallery").scrollTop = 0;
  return loadPage();
}

/** Loads the current page of the gallery, with the filters that `state` allows. */
export function showGallery({ classes, grades }) {
  const classOptions = classes.map(({ name, count }) => [`${name} (${count})`, name]);
  setOptions(classFilter, [["All classes", ""], ...classOptions]);
  setOptions(getElement("old-name"), classOptions);
  setOptions(
    getElement("class-names"),
    classes.map(({ name }) => [name, name]),
  );
  setOptions(gradeFilter, [["All grades", ""], ...grades.map(([name]) => [`grade ${name}`, name])]);
  classFilter.hidden = getElement("rename-section").hidden = !classes.length;
  gradeFilter.hidden = !grades.length;
  return loadPage();
}

/** `onOpen(id)` opens a photo for editing, and `onError(message)` reports a failed filter. */
export function bindGallery(onOpen, onError) {
  openPhoto = onOpen;
  // Not through runAction: a dropped change would leave the filters and the photos inconsistent.
  for (const filter of [statusFilter, classFilter, gradeFilter]) {
    filter.onchange = () => goToOffset(0).catch((error) => onError(error.message));
  }
  getElement("newer").onclick = () => runAction(() => goToOffset(Math.max(0, offset - PAGE_SIZE)));
  getElement("older").onclick = () => runAction(() => goToOffset(offset + PAGE_SIZE));
}

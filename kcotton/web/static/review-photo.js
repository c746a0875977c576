// The photo viewer: loading, prefetching and zoom.
import { createElement, getElement } from "./dom.js";
import { getPhotoBlob, RequestError } from "./review-api.js";

const viewer = getElement("viewer");
// Promises of decoded images by photo id: the current photo and the upcoming ones.
const images = new Map();

async function decodeImage(id) {
  const src = URL.createObjectURL(await getPhotoBlob(id));
  const image = createElement("img", { id: "photo", src, alt: "The photo to label" });
  await image.decode();
  return image;
}

function loadImage(id) {
  if (!images.has(id)) {
    const image = decodeImage(id);
    images.set(id, image);
    image.catch(() => images.delete(id));
  }
  return images.get(id);
}

/** Shows the photo of `card` or why it cannot be shown, and returns whether it is visible. */
export async function showPhoto(card, upcomingCards) {
  let image = createElement("img", { id: "photo", alt: "", hidden: true });
  let problem = "";
  try {
    if (card) image = await loadImage(card.id);
  } catch (error) {
    problem = error instanceof RequestError ? error.message : "The browser cannot show this photo.";
  }
  getElement("photo").replaceWith(image);
  getElement("photo-problem").textContent = problem;
  getElement("no-photo").hidden = !problem;
  viewer.dataset.id = card?.id ?? "";
  viewer.classList.remove("zoomed");
  prefetchImages(card, upcomingCards);
  return !image.hidden;
}

function prefetchImages(card, upcomingCards) {
  const upcomingIds = upcomingCards.map(({ id }) => id).filter((id) => id !== card?.id);
  for (const [id, image] of images) {
    if (id === card?.id || upcomingIds.includes(id)) continue;
    images.delete(id);
    image.then(({ src }) => URL.revokeObjectURL(src)).catch(() => {});
  }
  upcomingIds.forEach(loadImage);
}

/** Zooms in on the point (`x`, `y`), given as fractions of the viewer's size, or zooms out. */
export function toggleZoom(x = 0.5, y = 0.5) {
  viewer.classList.toggle("zoomed");
  viewer.scrollLeft = x * viewer.scrollWidth - viewer.clientWidth / 2;
  viewer.scrollTop = y * viewer.scrollHeight - viewer.clientHeight / 2;
}

viewer.onclick = ({ offsetX, offsetY, target }) => {
  if (target.id === "photo")
    toggleZoom(offsetX / target.clientWidth, offsetY / target.clientHeight);
};
getElement("zoom").onclick = () => toggleZoom();

// Label maps: `{width, height, labels}`, with the classes of annotations/label_maps.py.

const [BACKGROUND, LEAF, LESION] = [0, 1, 2];

/** For each brush, the new class of a background, a leaf and a lesion pixel. */
export const BRUSHES = {
  lesion: [LESION, LESION, LESION],
  eraser: [BACKGROUND, LEAF, LEAF],
  leaf: [LEAF, LEAF, LESION],
  ground: [BACKGROUND, BACKGROUND, BACKGROUND],
};

const packColor = (...rgba) => new Uint32Array(Uint8Array.from(rgba).buffer)[0];
const FILL_COLORS = [packColor(0, 0, 40, 80), 0, packColor(255, 0, 255, 45)];
const EDGE_COLORS = [0, packColor(0, 255, 255, 255), packColor(255, 0, 255, 255)];

export function decodeMask({ width, height, values, lengths }) {
  const labels = new Uint8Array(width * height);
  let offset = 0;
  for (const [index, length] of lengths.entries()) {
    labels.fill(values[index], offset, offset + length);
    offset += length;
  }
  return { width, height, labels };
}

export function encodeMask({ width, height, labels }) {
  const [values, lengths] = [[], []];
  let start = 0;
  for (let index = 1; index <= labels.length; index++) {
    if (labels[index] === labels[start]) continue;
    values.push(labels[start]);
    lengths.push(index - start);
    start = index;
  }
  return { width, height, values, lengths };
}

/** Returns the lesion area over the whole leaf's area, or null if there is no leaf. */
export function computeSeverity({ labels }) {
  const counts = [0, 0, 0];
  for (let index = 0; index < labels.length; index++) counts[labels[index]]++;
  const leafArea = counts[LEAF] + counts[LESION];
  return leafArea ? counts[LESION] / leafArea : null;
}

function getBounds({ width, height }, [x0, y0], [x1, y1], margin) {
  return {
    left: Math.max(0, Math.floor(Math.min(x0, x1) - margin)),
    top: Math.max(0, Math.floor(Math.min(y0, y1) - margin)),
    right: Math.min(width, Math.ceil(Math.max(x0, x1) + margin)),
    bottom: Math.min(height, Math.ceil(Math.max(y0, y1) + margin)),
  };
}

/** Paints the segment of `stroke` that ends at point `index`, and returns the changed bounds. */
export function paintSegment(mask, { brush, radius, points }, index) {
  const [start, end] = [points[Math.max(0, index - 1)], points[index]];
  const [dx, dy] = [end[0] - start[0], end[1] - start[1]];
  const bounds = getBounds(mask, start, end, radius);
  const mapping = BRUSHES[brush];
  for (let y = bounds.top; y < bounds.bottom; y++) {
    for (let x = bounds.left; x < bounds.right; x++) {
      const offsetX = x + 0.5 - start[0];
      const offsetY = y + 0.5 - start[1];
      const projection = (offsetX * dx + offsetY * dy) / (dx * dx + dy * dy || 1);
      const position = Math.min(1, Math.max(0, projection));
      if ((offsetX - position * dx) ** 2 + (offsetY - position * dy) ** 2 <= radius ** 2) {
        mask.labels[y * mask.width + x] = mapping[mask.labels[y * mask.width + x]];
      }
    }
  }
  return bounds;
}

/** Draws the mask's contours, `thickness` pixels wide, within `bounds` or everywhere. */
export function drawOverlay(canvas, mask, thickness, bounds) {
  const { width, height, labels } = mask;
  const { left, top, right, bottom } = bounds
    ? getBounds(mask, [bounds.left, bounds.top], [bounds.right, bounds.bottom], thickness)
    : { left: 0, top: 0, right: width, bottom: height };
  if (right <= left || bottom <= top) return;
  const image = new ImageData(right - left, bottom - top);
  const pixels = new Uint32Array(image.data.buffer);
  let pixelIndex = 0;
  for (let y = top; y < bottom; y++) {
    for (let x = left; x < right; x++) {
      const label = labels[y * width + x];
      const isEdge =
        labels[y * width + Math.max(0, x - thickness)] < label ||
        labels[y * width + Math.min(width - 1, x + thickness)] < label ||
        labels[Math.max(0, y - thickness) * width + x] < label ||
        labels[Math.min(height - 1, y + thickness) * width + x] < label;
      pixels[pixelIndex++] = (isEdge ? EDGE_COLORS : FILL_COLORS)[label];
    }
  }
  canvas.getContext("2d").putImageData(image, left, top);
}

// Decodes and resizes photos as image/decoding.py does, so that both give the same predictions.

// Large enough to label the photo later, at a tenth of the original's storage.
const STORED_SIDE = 1280;
// Pillow's filter weights are fixed-point numbers with this precision, which affects rounding.
const PILLOW_PRECISION_BITS = 22;

/** Returns the upright bitmap, or null if `file` is not an image that the browser can decode. */
export async function decodePhoto(file) {
  try {
    // EXIF orientation is the default. Chrome before 112 rejects the explicit "from-image".
    return await createImageBitmap(file);
  } catch (error) {
    if (error.name === "InvalidStateError") return null;
    throw error;
  }
}

/** Returns a canvas with `source` scaled to `width` by `height`, on a white background. */
export function drawScaled(source, width, height) {
  const canvas = new OffscreenCanvas(Math.max(1, width), Math.max(1, height));
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(source, 0, 0, canvas.width, canvas.height);
  return canvas;
}

export const getImageData = (canvas) =>
  canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);

/**
 * Halves `source` while its shorter side stays at least `minSide`, and returns a canvas. Halving
 * averages every pixel in any browser, whereas one large step may sample only a few.
 */
export function downscaleByHalving(source, minSide) {
  let result = source;
  while (Math.min(result.width, result.height) >= 2 * minSide) {
    result = drawScaled(result, Math.ceil(result.width / 2), Math.ceil(result.height / 2));
  }
  return result instanceof ImageBitmap ? drawScaled(result, result.width, result.height) : result;
}

export const encodeJpeg = (canvas) => canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });

/** Returns the JPEG for the log, which has none of the original's metadata. */
export function encodeStoredCopy(source) {
  const scale = Math.min(1, STORED_SIDE / Math.max(source.width, source.height));
  const [width, height] = [source.width * scale, source.height * scale].map(Math.round);
  const halved = downscaleByHalving(source, Math.min(width, height) || 1);
  return encodeJpeg(drawScaled(halved, width, height));
}

/** Returns the model's input: RGB from 0 to 255, resized to a square by Pillow's bilinear filter. */
export function createModelInput(canvas, side) {
  const { data, width, height } = getImageData(canvas);
  const columns = resampleAndTranspose(data, width, height, side);
  const rgba = resampleAndTranspose(columns, height, side, side);
  const rgb = new Float32Array(side * side * 3);
  for (let index = 0; index < rgb.length; index++) rgb[index] = rgba[index + Math.floor(index / 3)];
  return rgb;
}

function resampleAndTranspose(rgba, width, height, newWidth) {
  const result = new Uint8ClampedArray(newWidth * height * 4);
  const scale = width / newWidth;
  const support = Math.max(1, scale);
  for (let x = 0; x < newWidth; x++) {
    const center = (x + 0.5) * scale;
    const first = Math.max(0, Math.round(center - support));
    const count = Math.min(width, Math.round(center + support)) - first;
    const weights = Array.from({ length: count }, (_, tap) =>
      Math.max(0, 1 - Math.abs(first + tap + 0.5 - center) / support),
    );
    const total = weights.reduce((sum, weight) => sum + weight);
    const kernel = Int32Array.from(weights, (weight) =>
      Math.round((weight / total) * 2 ** PILLOW_PRECISION_BITS),
    );
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < 3; channel++) {
        const start = (y * width + first) * 4 + channel;
        let sum = 1 << (PILLOW_PRECISION_BITS - 1);
        for (let tap = 0; tap < count; tap++) sum += kernel[tap] * rgba[start + tap * 4];
        result[(x * height + y) * 4 + channel] = sum >> PILLOW_PRECISION_BITS;
      }
    }
  }
  return result;
}

// Blends a heatmap or a lesion mask over a photo.
import { drawScaled, encodeJpeg, getImageData } from "./photo.js";

const LESION_COLORS = Array.from({ length: 256 }, (_, level) => [255, 0, 255, 0.6 * level]);

/** Returns a JPEG. `heatmap` is a square grid from 0 to 1, and `colors` has 256 RGBA entries. */
export function overlayHeatmap(canvas, heatmap, colors) {
  const gridSide = Math.sqrt(heatmap.length);
  const grid = drawScaled(canvas, gridSide, gridSide);
  const gridData = getImageData(grid);
  for (const [cell, value] of heatmap.entries()) gridData.data[cell * 4] = 255 * value;
  grid.getContext("2d").putImageData(gridData, 0, 0);

  const output = drawScaled(grid, canvas.width, canvas.height);
  const levels = getImageData(output).data;
  const blended = getImageData(canvas);
  const pixels = blended.data;
  for (let offset = 0; offset < levels.length; offset += 4) {
    const color = colors[levels[offset]];
    for (let channel = 0; channel < 3; channel++) {
      pixels[offset + channel] += ((color[channel] - pixels[offset + channel]) * color[3]) / 255;
    }
  }
  output.getContext("2d").putImageData(blended, 0, 0);
  return encodeJpeg(output);
}

/** Returns a JPEG. `regions` has each cell's probabilities of background, leaf and lesion. */
export function overlayLesions(canvas, regions) {
  const mask = Float32Array.from({ length: regions.length / 3 }, (_, cell) => {
    const [background, leaf, lesion] = regions.subarray(3 * cell);
    return lesion >= Math.max(background, leaf);
  });
  return overlayHeatmap(canvas, mask, LESION_COLORS);
}

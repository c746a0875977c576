// Runs one user action at a time, so that a double tap cannot reach a photo that nobody has seen.
import { getElement } from "./dom.js";

export const DOUBLE_TAP_MS = 300;

let isLocked = false;

export const isBusy = () => isLocked;

export function showProblem(message) {
  getElement("problem").textContent = message;
}

function setLocked(value) {
  isLocked = value;
  getElement("screen").ariaBusy = String(value);
}

/**
 * Runs `action` and passes its error to `onError`, unless another action holds the lock.
 * The lock is held until the result is painted, and for at least `minDurationMs`.
 */
export async function runAction(action, { onError, minDurationMs = DOUBLE_TAP_MS } = {}) {
  if (isLocked) return;
  setLocked(true);
  const cooldown = new Promise((resolve) => setTimeout(resolve, minDurationMs));
  showProblem("");
  try {
    await action();
  } catch (error) {
    (onError ?? showProblem)(error.message);
  }
  // The second callback runs after the frame of the first has been painted.
  await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
  await cooldown;
  setLocked(false);
}

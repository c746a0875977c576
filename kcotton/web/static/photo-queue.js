// Turns the log's pending photos into leaves, one at a time and oldest first.
import { readCaptureMetadata } from "./exif.js";

export class PhotoQueue {
  /** "loading", "ready", or "unsupported" if the browser cannot run the model. */
  state = "loading";
  /** The IDs of the photos whose analysis failed. They stay in the log until `retry`. */
  failedIds = new Set();

  #originals = new Map();
  #taskCount = 0;
  #lastTask = Promise.resolve();

  /** `onProblem(key, values)` receives the UI string of each problem. */
  constructor(log, analyzer, { onChange, onProblem }) {
    Object.assign(this, { log, analyzer, onChange, onProblem });
  }

  get isBusy() {
    return this.#taskCount > 0;
  }

  load() {
    this.#enqueue(async () => {
      try {
        await this.analyzer.load();
        this.state = "ready";
      } catch (error) {
        console.error(error);
        this.state = "unsupported";
      }
    });
  }

  /** Analyzes every pending photo, including those that failed before. */
  retry() {
    this.failedIds.clear();
    this.process();
  }

  /** Analyzes the pending photos that have not failed. */
  process() {
    if (!this.log.getPhotos().length) return;
    this.#enqueue(async () => {
      while (this.state === "ready") {
        const photo = this.log.getPhotos().find(({ id }) => !this.failedIds.has(id));
        if (!photo) return;
        await this.#processPhoto(photo).catch((error) => {
          console.error(error);
          this.failedIds.add(photo.id);
          this.onChange();
        });
      }
    });
  }

  /** Recomputes the heatmap of `leaf`, which is called `name` in an error message. */
  updateHeatmap(plantId, leaf, name) {
    this.#enqueue(async () => {
      const file = this.#originals.get(leaf.id) ?? leaf.picture;
      const result = await this.analyzer.analyze(file).catch(console.error);
      if (!result) this.onProblem("failed", { file: name });
      else if (result.label === leaf.label) {
        this.log.updateLeaf(plantId, leaf.id, { heatmaps: result.heatmaps });
      }
    });
  }

  #enqueue(task) {
    this.#taskCount += 1;
    this.onChange();
    this.#lastTask = this.#lastTask.then(task).finally(() => {
      this.#taskCount -= 1;
      this.onChange();
    });
  }

  async #processPhoto(photo) {
    const { id, plantId, file, isSaved, recordsPosition } = photo;
    const [leaf, { time, position }] = await Promise.all([
      this.analyzer.analyze(file),
      isSaved ? readCaptureMetadata(file) : { time: photo.time },
    ]);
    // The user may have removed the photo during the analysis.
    if (!this.log.getPhotos(plantId).includes(photo)) return;
    if (leaf) {
      const { leaves, latitude } = this.log.getPlant(plantId);
      if (isSaved && recordsPosition && latitude === undefined) {
        if (position) this.log.updatePlant(plantId, position);
        else if (!leaves.length) this.onProblem("no_saved_place", { file: file.name });
      }
      this.#originals.set(id, file);
      this.log.addLeaf(plantId, { ...leaf, id, time });
    } else {
      this.onProblem("unreadable", { file: file.name });
    }
    this.log.removePhoto(photo);
  }
}

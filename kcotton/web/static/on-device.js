// Analyzes photos in the browser, with the model and the runtime that the page embeds.
import { getElement } from "./dom.js";
import { settings } from "./settings.js";
import { WorkerClient } from "./worker-client.js";

function readEmbeddedFiles() {
  const files = {};
  for (const { dataset, textContent } of document.querySelectorAll("script[data-file]")) {
    files[dataset.file] ??= [];
    files[dataset.file].push(textContent);
  }
  return files;
}

export class DeviceAnalyzer {
  // A page that is opened from a file can start a worker only from a blob.
  #worker = new WorkerClient(
    URL.createObjectURL(new Blob([getElement("worker").textContent], { type: "text/javascript" })),
  );

  async load() {
    await this.#worker.call("loadModel", readEmbeddedFiles(), settings);
    this.#worker.call("warmUpModel").catch(console.error);
  }

  /** Returns the leaf record for `file`, or null if it is not a readable photo. */
  async analyze(file) {
    if (!this.#worker.isRunning) await this.load();
    return this.#worker.call("analyzePhoto", file);
  }
}

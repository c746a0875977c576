// Calls the exports of worker-handlers.js in a Web Worker, so that the main thread never blocks.
import { applyTimeout } from "./timeout.js";

const TIMEOUT_SECONDS = 60;

export class WorkerClient {
  #worker;

  constructor(url) {
    this.url = url;
  }

  /** False before the first call and after a failed one. The next call starts a new worker. */
  get isRunning() {
    return Boolean(this.#worker);
  }

  async call(name, ...parameters) {
    this.#worker ??= new Worker(this.url);
    const worker = this.#worker;
    const { port1, port2 } = new MessageChannel();
    const response = new Promise((resolve, reject) => {
      port1.onmessage = ({ data }) =>
        data.error ? reject(new Error(data.error)) : resolve(data.result);
      worker.onerror = ({ message }) => reject(new Error(`The worker failed: ${message}`));
      worker.postMessage({ name, parameters }, [port2]);
    });
    try {
      return await applyTimeout(response, TIMEOUT_SECONDS);
    } catch (error) {
      worker.terminate();
      if (this.#worker === worker) this.#worker = undefined;
      throw error;
    } finally {
      port1.close();
    }
  }
}

// An IndexedDB database with one object store, whose key is each record's `id`.
import { applyTimeout } from "./timeout.js";

const TIMEOUT_SECONDS = 15;

export class ObjectStore {
  #connection;

  constructor(databaseName, storeName) {
    this.databaseName = databaseName;
    this.storeName = storeName;
  }

  getAll() {
    return this.#execute("readonly", (store) => store.getAll());
  }

  put(record) {
    return this.#execute("readwrite", (store) => store.put(record));
  }

  delete(id) {
    return this.#execute("readwrite", (store) => store.delete(id));
  }

  /** Atomically replaces record `id` with `transform(record)`, and returns the stored result. */
  update(id, transform) {
    return this.#execute("readwrite", (store) => {
      const output = {};
      store.get(id).onsuccess = ({ target }) => {
        try {
          store.put(transform(target.result));
          // The record is read again because its previous blobs are deleted with it.
          store.get(id).onsuccess = (event) => {
            output.result = event.target.result;
          };
        } catch (error) {
          console.error(error);
          store.transaction.abort();
        }
      };
      return output;
    });
  }

  /** Retries once on a new connection, because iOS closes connections under memory pressure. */
  #execute(mode, createRequest) {
    const attempt = () =>
      applyTimeout(this.#runTransaction(mode, createRequest), TIMEOUT_SECONDS).catch((error) => {
        this.#connection?.then((database) => database.close()).catch(() => {});
        this.#connection = undefined;
        throw error;
      });
    return attempt().catch(attempt);
  }

  async #runTransaction(mode, createRequest) {
    this.#connection ??= this.#connect();
    const transaction = (await this.#connection).transaction(this.storeName, mode);
    const request = createRequest(transaction.objectStore(this.storeName));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  }

  #connect() {
    return new Promise((resolve, reject) => {
      // Older pages share the origin, and cannot open a database with a higher version.
      const request = indexedDB.open(this.databaseName, 1);
      request.onupgradeneeded = () =>
        request.result.createObjectStore(this.storeName, { keyPath: "id" });
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    });
  }
}

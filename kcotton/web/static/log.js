// The plants and the pending photos, in memory and in IndexedDB.
//
// A plant is {id, plot, time, latitude, longitude, leaves, known, saved}, where `known` lists the
// model's labels. A pending photo is {id, plantId, file, ...}, and becomes the leaf with its `id`.
import { ObjectStore } from "./object-store.js";

let idCount = 0;

/** Returns an ID that sorts by creation time, and is unique across devices. */
export function createId() {
  const [random] = crypto.getRandomValues(new Uint32Array(1));
  const sequence = (idCount++).toString(36).padStart(3, "0");
  return `${Date.now().toString(36)}-${sequence}${random.toString(36)}`;
}

const compareIds = (first, second) => (first.id < second.id ? -1 : 1);

/** Gives an ID to each leaf that lacks one, as those stored by kcotton 0.3.0 do. */
function addLeafIds(plant) {
  for (const [index, leaf] of plant.leaves.entries()) {
    leaf.id ??= `${String(index).padStart(4, "0")}-${plant.id}`;
  }
  return plant;
}

export class PlantLog {
  /** Whether the last synchronization failed. Unsaved changes stay in memory, and are retried. */
  hasStorageError = false;

  #plants = new Map();
  #photos = new Map();
  #plantStore = new ObjectStore("kcotton", "plants");
  #photoStore = new ObjectStore("kcotton-pending", "photos");
  /** The mutations of each plant ID. They are replayed on the stored record, so tabs merge. */
  #unsavedMutations = new Map();
  /** The plant ID of each photo ID whose addition or removal is not stored yet. */
  #unsavedPhotos = new Map();
  #synchronization = Promise.resolve();

  constructor(labels, onChange) {
    this.labels = labels;
    this.onChange = onChange;
  }

  getPlant(id) {
    return this.#plants.get(id);
  }

  /** Returns the plants that have a leaf or a pending photo, and `extraId`, oldest first. */
  getPlants(extraId) {
    const ids = new Set([extraId, ...this.getPhotos().map(({ plantId }) => plantId)]);
    const plants = [...this.#plants.values()];
    return plants.filter(({ id, leaves }) => leaves.length || ids.has(id)).sort(compareIds);
  }

  /** Returns the pending photos of `plantId`, or of all plants, oldest first. */
  getPhotos(plantId) {
    const photos = [...this.#photos.values()];
    return photos.filter((photo) => !plantId || photo.plantId === plantId).sort(compareIds);
  }

  /** Sets `fields` on the plant, and creates it if necessary. */
  updatePlant(id, fields) {
    if (!this.#plants.has(id)) this.#plants.set(id, { id, leaves: [] });
    this.#mutatePlant(id, (plant) => Object.assign(plant, fields));
  }

  addLeaf(plantId, leaf) {
    this.#mutatePlant(plantId, (plant) => {
      if (!plant.leaves.some(({ id }) => id === leaf.id)) plant.leaves.push({ ...leaf });
      plant.leaves.sort(compareIds);
    });
  }

  updateLeaf(plantId, leafId, fields) {
    this.#mutatePlant(plantId, ({ leaves }) =>
      Object.assign(leaves.find(({ id }) => id === leafId) ?? {}, fields),
    );
  }

  removeLeaf(plantId, leafId) {
    this.#mutatePlant(plantId, (plant) => {
      plant.leaves = plant.leaves.filter(({ id }) => id !== leafId);
    });
  }

  addPhoto(photo) {
    this.#photos.set(photo.id, photo);
    this.#unsavedPhotos.set(photo.id, photo.plantId);
    this.#save();
  }

  removePhoto(photo) {
    this.#photos.delete(photo.id);
    this.#unsavedPhotos.set(photo.id, photo.plantId);
    this.#save();
  }

  clear() {
    for (const photo of this.getPhotos()) this.removePhoto(photo);
    for (const id of this.#plants.keys()) this.#unsavedMutations.set(id, []);
    this.#plants.clear();
    this.#save();
  }

  /** Stores the unsaved changes, and reads those of earlier visits and other tabs. */
  synchronize() {
    return this.#schedule(() => this.#writeChanges().finally(() => this.#readRecords()));
  }

  #mutatePlant(id, mutate) {
    if (!this.#plants.has(id)) return;
    const metadata = { known: this.labels, saved: Date.now() };
    const mutation = (plant) => mutate(Object.assign(plant, metadata));
    mutation(this.#plants.get(id));
    this.#unsavedMutations.set(id, [...(this.#unsavedMutations.get(id) ?? []), mutation]);
    this.#save();
  }

  #save() {
    this.onChange();
    this.#schedule(() => this.#writeChanges());
  }

  #schedule(operation) {
    this.#synchronization = this.#synchronization.then(async () => {
      try {
        await operation();
        this.hasStorageError = false;
      } catch (error) {
        console.error(error);
        this.hasStorageError = true;
      }
      this.onChange();
    });
    return this.#synchronization;
  }

  async #writeChanges() {
    // A failed write must not block the others: a smaller record may fit, and deletions free space.
    const errors = [];
    const recordError = (error) => errors.push(error);
    for (const id of [...this.#unsavedMutations.keys()]) {
      await this.#writePlant(id).catch(recordError);
    }
    for (const [id, plantId] of [...this.#unsavedPhotos]) {
      await this.#writePhoto(id, plantId).catch(recordError);
    }
    if (errors.length) throw errors[0];
  }

  async #writePlant(id) {
    const mutations = this.#unsavedMutations.get(id);
    const localPlant = this.#plants.get(id);
    const merge = (record) => {
      if (!record) return localPlant;
      addLeafIds(record);
      for (const mutation of mutations) mutation(record);
      return record;
    };
    const stored = await (localPlant
      ? this.#plantStore.update(id, merge)
      : this.#plantStore.delete(id));
    // Mutations are idempotent, so if more arrived meanwhile, the next write replays them all.
    if (this.#unsavedMutations.get(id) !== mutations) return;
    this.#unsavedMutations.delete(id);
    if (stored) this.#plants.set(id, stored);
  }

  async #writePhoto(id, plantId) {
    const photo = this.#photos.get(id);
    // The original is deleted only after its leaf is stored.
    if (!photo && this.#unsavedMutations.has(plantId)) return;
    await (photo ? this.#photoStore.put(photo) : this.#photoStore.delete(id));
    if (this.#photos.get(id) === photo) this.#unsavedPhotos.delete(id);
  }

  async #readRecords() {
    for (const plant of await this.#plantStore.getAll()) {
      // Pages of different models may share one origin. A taught model keeps the old labels.
      const isCompatible = plant.known.every((label) => this.labels.includes(label));
      if (isCompatible && !this.#unsavedMutations.has(plant.id)) {
        this.#plants.set(plant.id, addLeafIds(plant));
      }
    }
    for (const photo of await this.#photoStore.getAll()) {
      const isNew = !this.#photos.has(photo.id) && !this.#unsavedPhotos.has(photo.id);
      if (isNew && this.#plants.has(photo.plantId)) this.#photos.set(photo.id, photo);
    }
  }
}

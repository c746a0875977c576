// Unsaved edits, in localStorage. A draft is `{task, strokes}`: its task holds the mask that the
// strokes were drawn on, since a later proposal may differ.

const PREFIX = "kcotton-mask-draft:";

export const readDraft = (id) => JSON.parse(localStorage.getItem(PREFIX + id));

export const deleteDraft = (id) => localStorage.removeItem(PREFIX + id);

export function writeDraft(task, strokes) {
  if (strokes.length) localStorage.setItem(PREFIX + task.id, JSON.stringify({ task, strokes }));
  else deleteDraft(task.id);
}

export const listDraftIds = () =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => key.slice(PREFIX.length));

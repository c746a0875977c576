// Groups plants by plot and by the local date of their entry, so that each visit has its own tally.

/** Returns the date of `time` in the device's time zone, as YYYY-MM-DD. */
export function formatLocalDate(time) {
  const offset = new Date(time).getTimezoneOffset() * 60_000;
  return new Date(time - offset).toISOString().slice(0, 10);
}

const getVisitKey = ({ plot, time }) => `${formatLocalDate(time)} ${plot}`;

/** Returns an array of plants for each plot and date, ordered by their newest plant. */
export function groupByVisit(plants) {
  const groups = new Map();
  for (const plant of plants) {
    const key = getVisitKey(plant);
    const group = groups.get(key) ?? [];
    group.push(plant);
    groups.delete(key);
    groups.set(key, group);
  }
  return [...groups.values()];
}

/** Returns those of `plants` that have the plot and date of `plant`. */
export const filterByVisit = (plants, plant) =>
  plants.filter((other) => getVisitKey(other) === getVisitKey(plant));

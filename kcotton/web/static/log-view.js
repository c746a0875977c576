// Renders the log: a tally and a list of plants for each plot.
import { describePlant, describePlot } from "./answer.js";
import { createButton, createElement, createParagraph, getElement } from "./dom.js";
import { formatLocalDate, groupByVisit } from "./plots.js";
import { formatText, isolateText, renderText } from "./settings.js";

const dateFormat = new Intl.DateTimeFormat([], { dateStyle: "medium" });
const timeFormat = new Intl.DateTimeFormat([], { timeStyle: "short" });

export const createPlotName = (plot) =>
  plot
    ? createElement("bdi", {}, formatText("plot"), " ", isolateText(plot))
    : renderText("no_plot");

/** Returns the first photo's time, or its date if it was not taken on the day of its entry. */
function formatCaptureTime({ time, leaves }) {
  const captureTime = leaves[0]?.time ?? time;
  const isSameDay = formatLocalDate(captureTime) === formatLocalDate(time);
  return (isSameDay ? timeFormat : dateFormat).format(captureTime);
}

const createRow = (tag, contents) =>
  createElement("tr", {}, ...contents.map((content) => createElement(tag, {}, content)));

function createTally([{ plot, time }], answers) {
  const { headline, status, counts, meanGrade } = describePlot(answers);
  const items = counts.map(([name, count]) =>
    createElement("li", {}, isolateText(name), ": ", createElement("b", {}, count)),
  );
  return createElement(
    "div",
    { className: `tally card ${status}` },
    createElement("h3", {}, createPlotName(plot)),
    createElement("small", {}, isolateText(dateFormat.format(time))),
    createParagraph(headline),
    createElement("ul", {}, ...items),
    createParagraph(meanGrade),
  );
}

function createVisitSection(plants, openId, onOpen) {
  const answers = plants.map(({ leaves }) => describePlant(leaves));
  const rows = plants.map((plant, index) => {
    const { id } = plant;
    const button = createButton(() => onOpen(id), answers[index].name);
    const row = createRow("td", [index + 1, isolateText(formatCaptureTime(plant)), button]);
    row.setAttribute("aria-current", id === openId);
    return row;
  });
  const headings = ["plant", "time", "answer"].map((key) => formatText(key));
  const table = createElement("table", {}, createRow("th", headings), ...rows.reverse());
  return createElement("section", {}, createTally(plants, answers), table);
}

let renderedLog;

export function renderLog(plants, openId, onOpen) {
  // An unnecessary render would replace a button between its press and its release.
  const getState = ({ id, plot, saved, leaves }) => [id, plot, saved, leaves.length];
  const signature = JSON.stringify([openId, plants.map(getState)]);
  if (signature === renderedLog) return;
  renderedLog = signature;

  getElement("log").hidden = !plants.length;
  getElement("count").textContent = formatText("log", { count: plants.length });
  const sections = groupByVisit(plants).map((group) => createVisitSection(group, openId, onOpen));
  getElement("plants").replaceChildren(...sections.reverse());
}

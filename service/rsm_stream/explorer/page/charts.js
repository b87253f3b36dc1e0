// Renders a trial's confusion matrix and calibration chart.

import { ACCENT_COLOUR, getClassColour, interpolateColours } from "./appearance.js";
import { createElement, createHint, createSvgElement, createSwatch, formatCount, formatPercent } from "./dom.js";

const MAX_CLASS_COUNT = 10;
const [ERROR_COLOUR, GROUPED_COLOUR] = ["#b4500f", "#5b6778"];
const sumValues = (numbers) => numbers.reduce((sum, number) => sum + number, 0);

/** The classes with the most held-out nodes; the rest share a last row and column. */
function groupClasses(confusion, { classes, target }) {
  const all = classes.map((name, index) => ({ name, colour: getClassColour(name, target), indices: [index] }));
  if (all.length <= MAX_CLASS_COUNT) return all;
  all.sort((a, b) => sumValues(confusion[b.indices[0]]) - sumValues(confusion[a.indices[0]]));
  const rest = all.splice(MAX_CLASS_COUNT - 1);
  return [
    ...all,
    { name: `${rest.length} others`, colour: getClassColour(null), indices: rest.flatMap(({ indices }) => indices) },
  ];
}

export function createConfusionMatrix({ confusion }, trial) {
  const groups = groupClasses(confusion, trial);
  const rows = groups.map((truth) => {
    const sizes = groups.map((predicted) =>
      sumValues(truth.indices.flatMap((row) => predicted.indices.map((column) => confusion[row][column]))),
    );
    const cells = sizes.map((size, index) => {
      const fraction = Math.sqrt(size / Math.max(sumValues(sizes), 1));
      const style = {
        background: interpolateColours(
          [
            "#f6f8fa",
            groups[index] !== truth ? ERROR_COLOUR : truth.indices.length > 1 ? GROUPED_COLOUR : ACCENT_COLOUR,
          ],
          fraction,
        ),
        color: fraction > 0.7 ? "#fff" : "",
      };
      return createElement(
        size ? "td" : "td.zero",
        { style, title: `${truth.name}, guessed as ${groups[index].name}` },
        formatCount(size),
      );
    });
    return createElement(
      "tr",
      {},
      createElement("th", { scope: "row", title: truth.name }, createSwatch(truth.colour), truth.name),
      cells,
    );
  });
  const columns = groups.map(({ name, colour }) =>
    createElement("th", { scope: "col", title: name, "aria-label": name }, createSwatch(colour)),
  );
  return createElement(
    "table.confusion",
    {},
    createElement("tr", {}, createElement("th.corner", {}, "true ↓ guess →"), columns),
    rows,
  );
}

export function createCalibrationChart({ calibration, held_out: heldOut }) {
  const [x, y] = [(fraction) => 44 + 270 * fraction, (fraction) => 122 - 112 * fraction];
  const grid = [0, 0.5, 1].map((fraction) => [
    createSvgElement("line", { class: "grid", x1: x(0), x2: x(1), y1: y(fraction), y2: y(fraction) }),
    createSvgElement("text", { x: x(0) - 8, y: y(fraction) + 4, "text-anchor": "end" }, `${100 * fraction}%`),
    createSvgElement(
      "text",
      { x: x(fraction), y: y(0) + 17, "text-anchor": "middle" },
      fraction === 0.5 ? "50% sure" : `${100 * fraction}%`,
    ),
  ]);
  const points = calibration.map(({ confidence, accuracy, count: size }) => {
    const title = createSvgElement(
      "title",
      {},
      `${formatCount(size)} nodes: ${formatPercent(confidence)} sure, ${formatPercent(accuracy)} right`,
    );
    return createSvgElement(
      "circle",
      { cx: x(confidence), cy: y(accuracy), r: 2 + 7 * Math.sqrt(size / heldOut) },
      title,
    );
  });
  const diagonal = createSvgElement("line", { class: "ideal", x1: x(0), y1: y(0), x2: x(1), y2: y(1) });
  const chart = createSvgElement(
    "svg",
    { class: "calibration", viewBox: "0 0 336 144", role: "img", "aria-label": "Accuracy by confidence" },
    grid,
    diagonal,
    points,
  );
  return [chart, createHint("How often it is right, by how sure it is. On the dashed line, the two agree.")];
}

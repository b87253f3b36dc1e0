// Renders the legend of colours, outlines and sizes, and the counts of drawn nodes and edges.

import {
  NO_PREDICTION_COLOUR,
  getDisplayedClasses,
  getDisplayedColour,
  getDisplayedPrediction,
  getEntropyRamp,
  getSizeMetric,
  isTrialShown,
} from "./appearance.js";
import {
  createButton,
  createElement,
  createSwatch,
  formatCount,
  formatCountWithNoun,
  getById,
  updateChildren,
} from "./dom.js";
import { setState, state, subscribe } from "./store.js";

const SIZE_METRIC_TITLES = {
  degree: "degree",
  core: "k-core among drawn nodes",
  triangles: "triangles among drawn nodes",
};

export function initLegend() {
  subscribe(["drawing", "colour", "size", "safe", "source", "trial", "isolated", "nodeStatistics", "fitting"], () => {
    if (!state.drawing) return;
    const nodes = [...state.drawing.nodes.values()];
    updateChildren(
      getById("legend"),
      nodes.length > 0 && [
        state.colour === "class" ? createClassEntries(nodes) : createRampEntry(),
        createMarkerEntries(nodes),
      ],
    );
    updateChildren(getById("view-summary"), nodes.length > 0 && createViewSummary(nodes));
  });
}

const createEntry = (...parts) => createElement("span.key", {}, parts);

function createClassEntries(nodes) {
  const sizes = new Map(getDisplayedClasses().map((name) => [name, 0]));
  for (const { label } of nodes.map(getDisplayedPrediction))
    if (label != null) sizes.set(label, (sizes.get(label) ?? 0) + 1);
  return [...sizes].map(([name, size]) => {
    const parts = [
      createSwatch(getDisplayedColour(name)),
      createElement("span.name", {}, name),
      createElement("small", {}, `(${formatCount(size)})`),
    ];
    const toggleClassFilter = () => setState({ isolated: state.isolated === name ? "" : name, node: "" });
    return createButton(parts, toggleClassFilter, {
      class: "key",
      title: name,
      "aria-pressed": String(state.isolated === name),
    });
  });
}

function createRampEntry() {
  const colours = createElement("span.ramp", {
    style: { background: `linear-gradient(to right, ${getEntropyRamp()})` },
  });
  return createEntry("Sure", colours, "Unsure (entropy)");
}

function createMarkerEntries(nodes) {
  const isMissing = (prediction) => (state.colour === "class" ? prediction.label : prediction.entropy) == null;
  return [
    nodes.some((node) => node.classified && isMissing(getDisplayedPrediction(node))) &&
      createEntry(createSwatch(NO_PREDICTION_COLOUR), "No prediction"),
    new Set(nodes.map((node) => getDisplayedPrediction(node).given)).size > 1 &&
      createEntry(createElement("span.swatch.given"), "Label given"),
    nodes.some((node) => !node.classified) &&
      createEntry(createElement("span.swatch.unclassified"), "Only links others"),
  ];
}

function describeSizeMetric(nodes) {
  const metrics = nodes.map(getSizeMetric);
  if (state.size !== "wrong")
    return `Size: ${SIZE_METRIC_TITLES[state.size]}, up to ${formatCount(Math.max(...metrics))}.`;
  if (!state.trial)
    return state.trialError ? `No trial: ${state.trialError}.` : "Fitting a trial, to find misclassified nodes…";
  return `Large: the ${formatCount(metrics.filter(Boolean).length)} that the trial misclassified.`;
}

function createViewSummary(nodes) {
  const { total, edges, complete, sample } = state.drawing;
  const isFullGraph = nodes.length >= total;
  return [
    isFullGraph
      ? `All ${formatCountWithNoun(total, "node")}`
      : `${formatCount(nodes.length)} of ${formatCountWithNoun(total, "node")}`,
    complete
      ? ` and ${formatCountWithNoun(edges.length, "edge")}. `
      : ` and ${formatCount(edges.length)} of their edges. `,
    !isFullGraph && (state.drawing.full ? "The view is full. " : "Search or expand a node for more. "),
    describeSizeMetric(nodes),
    isTrialShown() && createElement("strong", {}, " Colours are the trial’s."),
    !sample && createButton("Back to the overview", () => setState({ sample: true }), { class: "link" }),
  ];
}

// The selected subgraph: its statistics, and a comparison of a local model with the global model.

import { cancelPrevious, requestGraph } from "./api.js";
import { getDisplayedColour, getDisplayedPrediction } from "./appearance.js";
import { createConfusionMatrix } from "./charts.js";
import {
  createBar,
  createButton,
  createElement,
  createHeading,
  createHint,
  createPropertyList,
  formatCount,
  formatCountWithNoun,
  formatPercent,
  getById,
  showToast,
  updateChildren,
} from "./dom.js";
import { navigateToNode } from "./search.js";
import { setState, state, subscribe } from "./store.js";
import { isMisclassified, refitTrial, requestTrial } from "./trial.js";

const MAX_LISTED_NODE_COUNT = 30;
let statistics = null;
let comparison = null; // a trial result, or an error message

const loadStatistics = cancelPrevious(
  async (signal) => {
    statistics = state.selection.length
      ? await requestGraph("/statistics", { body: { ids: state.selection }, signal })
      : null;
    render();
  },
  (error) => showToast(error.message),
);

const compareModels = cancelPrevious(
  async (signal) => {
    comparison = null;
    render();
    if (state.selection.length) comparison = await requestTrial(state.selection, signal, { local: true });
    render();
  },
  (error) => {
    comparison = error.message;
    render();
  },
);

export function initSelectionPanel() {
  let shown = {};
  subscribe(["selection", "choice", "tab", "drawing"], () => {
    const { selection, choice, tab, drawing } = state;
    if (tab !== "selection" || !drawing || (shown.selection === selection && shown.choice === choice)) return;
    [shown, statistics] = [{ selection, choice }, null];
    loadStatistics();
    compareModels();
  });
  subscribe(["tab", "drawing", "safe", "source", "trial", "fitting"], render);
  render();
}

async function selectMisclassified() {
  if (!state.trial) await refitTrial();
  if (!state.trial) return showToast(`No trial: ${state.trialError ?? "the graph is empty"}.`);
  const selection = [...state.trial.guesses].filter(([, prediction]) => isMisclassified(prediction)).map(([id]) => id);
  if (!selection.length) showToast("The trial got every drawn node right.");
  setState({ selection, source: "trial" });
}

function render() {
  if (state.tab !== "selection") return;
  const isEmpty = !state.selection.length;
  const actions = createElement(
    "div.row",
    {},
    createButton(state.fitting ? "Fitting a trial…" : "Select misclassified", selectMisclassified, {
      disabled: state.fitting,
    }),
    !isEmpty && createButton("Clear", () => setState({ selection: [] })),
  );
  const instructions = [
    createElement("h2", {}, "Study part of the graph"),
    createHint(
      "Press Select, or hold Shift, and drag a box around some nodes. Or take those that the trial got wrong.",
    ),
  ];
  const title = createElement("h2", {}, `${formatCountWithNoun(state.selection.length, "node")} selected`);
  updateChildren(
    getById("selection"),
    isEmpty
      ? [instructions, actions]
      : [
          title,
          actions,
          createStatisticsSection(),
          createComparisonSection(),
          createClassDistribution(),
          createNodeList(),
        ],
  );
}

function createStatisticsSection() {
  if (!statistics) return createHint("Counting…");
  return [
    createHeading("Subgraph"),
    createPropertyList([
      ["Edges", `${statistics.complete ? "" : "over "}${formatCount(statistics.edges)}`],
      ["Components", formatCount(statistics.components)],
      ["Density", Number(statistics.density.toPrecision(2))],
      ["Clustering", statistics.clustering.toFixed(2)],
      ["Mean degree", statistics.mean_degree.toFixed(1)],
      ["Max degree", formatCount(statistics.max_degree)],
      ["Max k-core", formatCount(statistics.max_core)],
      ["Triangles", formatCount(statistics.triangles)],
    ]),
  ];
}

function createComparisonSection() {
  const title = createHeading("Local model beside the global one");
  if (comparison === null) return [title, createHint("Fitting both…")];
  if (typeof comparison === "string") return [title, createHint(`No local model: ${comparison}.`)];
  const { local, overall } = comparison;
  const createRow = (name, text) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, name),
      [local, overall].map((scores) => createElement("td", {}, text(scores))),
    );
  const table = createElement(
    "table.comparison",
    {},
    createElement(
      "tr",
      {},
      ["", "Local", "Global"].map((name) => createElement("th", { scope: "col" }, name)),
    ),
    createRow("Held-out accuracy", (scores) => formatPercent(scores.accuracy)),
    createRow("Macro F1", (scores) => formatPercent(scores.macro_f1)),
    createRow("Labels known", (scores) => formatCount(scores.known)),
  );
  const method = createHint(
    `Both are scored on the same ${formatCountWithNoun(local.held_out, "hidden label")} of the selection. `,
    `The local one sees nothing outside it.`,
  );
  return [title, table, method, createHeading("The local model’s confusion"), createConfusionMatrix(local, comparison)];
}

function createClassDistribution() {
  const nodes = state.selection.map((id) => state.drawing?.nodes.get(id)).filter((node) => node?.classified);
  const groups = [...Map.groupBy(nodes, (node) => getDisplayedPrediction(node).label)].sort(
    ([, a], [, b]) => b.length - a.length,
  );
  const bars = groups
    .slice(0, 8)
    .map(([name, { length }]) =>
      createBar(name ?? "No prediction", length / nodes.length, getDisplayedColour(name), formatCount(length)),
    );
  return bars.length > 0 && [createHeading("Classes as drawn"), bars];
}

function createNodeList() {
  const omittedCount = state.selection.length - MAX_LISTED_NODE_COUNT;
  const links = state.selection.slice(0, MAX_LISTED_NODE_COUNT).map((id) => createButton(id, () => navigateToNode(id)));
  return [
    createHeading("Nodes"),
    createElement(
      "div.chips",
      {},
      links,
      omittedCount > 0 && createElement("small", {}, `and ${formatCount(omittedCount)} more`),
    ),
  ];
}

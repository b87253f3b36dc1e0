// The node panel: probabilities, explanation, features, and the form that sets or retracts the label.

import { ApiError, coalesceCalls, requestGraph } from "./api.js";
import { getClassColour } from "./appearance.js";
import {
  createBar,
  createButton,
  createElement,
  createHeading,
  createHint,
  createPropertyList,
  createSwatch,
  formatCount,
  formatCountWithNoun,
  formatPercent,
  getById,
  showToast,
  updateChildren,
} from "./dom.js";
import { createExplanation } from "./explanation.js";
import { EXPANSION_STEP } from "./graph-view.js";
import { scheduleRedraw } from "./polling.js";
import { expandNode, setState, state, subscribe } from "./store.js";

const MAX_CLASS_COUNT = 4;
const [top, bottom] = [createElement("div"), createElement("div")];
const input = createElement("input", {
  list: "classes",
  "aria-label": "Label",
  placeholder: "Choose or type a class",
  maxlength: 256,
  required: true,
});
const classList = createElement("datalist", { id: "classes" });
const retractButton = createButton("Retract", () => sendLabel(null));
const form = createElement(
  "form.row.labelling",
  { onsubmit: submitLabel },
  input,
  classList,
  createElement("button.primary", {}, "Set label"),
  retractButton,
);
let errorMessage = null;

const loadDetails = coalesceCalls(async () => {
  const id = state.node;
  if (!id) return;
  let details = null;
  try {
    details = await requestGraph("/details", { query: { id } });
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (id === state.node)
      errorMessage = error.status === 404 ? "This node is not in the graph, or no longer." : error.message;
  }
  if (id !== state.node) return;
  const { neighbours = [], similar = [] } = details?.explanation ?? {};
  const ids = new Set([...neighbours, ...similar].map((node) => node.id));
  const isSame = ids.size === state.evidence.size && [...ids].every((other) => state.evidence.has(other));
  setState({ details, evidence: isSame ? state.evidence : ids });
  render();
});

export function initNodePanel() {
  updateChildren(getById("node"), top, form, bottom);
  subscribe(["node"], () => {
    [errorMessage, input.value] = [null, ""];
    setState({ details: null, evidence: new Set() });
    getById("node").scrollTop = 0;
  });
  subscribe(["node", "drawing", "tab"], () => state.tab === "node" && state.drawing && loadDetails());
  subscribe(["node", "drawing", "safe", "source", "sample"], render);
  render();
}

function submitLabel(event) {
  event.preventDefault();
  const text = input.value.trim();
  // "Fraud " for "fraud" would create a new class in production.
  const matchingClasses = state.drawing.classes.filter((name) => name.trim().toLowerCase() === text.toLowerCase());
  const label = matchingClasses.includes(input.value) ? input.value : matchingClasses[0];
  if (label === undefined && (!text || !confirm(`There is no class “${text}” yet. Add it?`))) return;
  sendLabel(label ?? text);
}

async function sendLabel(label) {
  const id = state.node;
  try {
    await requestGraph("/events", { body: { op: "label", id, label } });
  } catch (error) {
    return showToast(`The label may not have been sent. ${error.message}`);
  }
  input.value = "";
  showToast(label === null ? `Sent: ${id} has no label.` : `Sent: ${id} is ${label}.`);
  scheduleRedraw();
}

function render() {
  const { node, details } = state;
  const explanation = details?.explanation;
  form.hidden = !explanation;
  retractButton.hidden = explanation?.given_label == null;
  updateChildren(
    classList,
    (state.drawing?.classes ?? []).map((value) => createElement("option", { value })),
  );
  if (!node) {
    const shortcuts = "Double-click one to draw more of its neighbours. Press / to search.";
    updateChildren(
      top,
      createElement("h2", {}, "Ask why"),
      createHint("Click a node, or search for one, to see its prediction and the evidence for it."),
      createHint(shortcuts),
    );
  } else if (!details) {
    updateChildren(
      top,
      createElement("h2", {}, node),
      errorMessage ? createElement("p.error", {}, errorMessage) : createHint("Loading…"),
    );
  } else {
    const subtitle = createHint(
      [details.type, formatCountWithNoun(details.degree, "edge")].filter(Boolean).join(" · "),
      createExpansionControls(details),
    );
    updateChildren(
      top,
      createElement("h2", {}, node),
      subtitle,
      explanation
        ? createPredictionSection(explanation)
        : createHint("Nodes of this type only link others, and get no prediction."),
    );
  }
  updateChildren(bottom, explanation && createExplanation(explanation), details && createFeatureSection(details));
}

function createExpansionControls({ id, degree }) {
  const drawnEdges = state.drawing.edges.filter(({ src, dst }) => src === id || dst === id).length;
  const requestedCount = new Map(state.expanded).get(id) ?? 0;
  const expandNeighbours = () => expandNode(id, requestedCount + EXPANSION_STEP);
  const showEgoNetwork = () => setState({ sample: false, expanded: [[id, Math.max(requestedCount, EXPANSION_STEP)]] });
  return [
    drawnEdges < degree &&
      requestedCount < degree && [
        `, ${formatCount(drawnEdges)} drawn · `,
        createButton("Expand", expandNeighbours, { class: "link", "data-next": `${requestedCount} ${id}` }),
      ],
    state.sample && [
      " · ",
      createButton("Show only its ring", showEgoNetwork, { class: "link", "data-next": `${requestedCount} ${id}` }),
    ],
  ];
}

function createPredictionSection({ basis, label, given_label: given, probabilities }) {
  const shown = given ?? label;
  const basisText =
    given !== null
      ? "given"
      : label !== null
        ? `predicted, ${formatPercent(probabilities[label])}`
        : basis === "none"
          ? "no evidence yet"
          : "too unsure";
  const sortedProbabilities = Object.entries(probabilities)
    .filter(([, fraction]) => fraction >= 0.0005)
    .sort(([, a], [, b]) => b - a);
  return [
    createElement(
      "p.prediction",
      {},
      createSwatch(getClassColour(shown)),
      createElement("span.name", {}, shown ?? "No prediction"),
      createElement("small", {}, basisText),
    ),
    state.source === "trial" && createHint("This panel is production’s prediction, not the trial’s."),
    given !== null &&
      label !== null &&
      label !== given &&
      createElement(
        "p.warning",
        {},
        "The model would say ",
        createElement("b", {}, label),
        ". This label may be wrong.",
      ),
    sortedProbabilities.length > 0 && createHeading(given === null ? "Probabilities" : "The model’s own prediction"),
    sortedProbabilities
      .slice(0, MAX_CLASS_COUNT)
      .map(([name, fraction]) =>
        createBar(createElement("span", { title: name }, name), fraction, getClassColour(name)),
      ),
  ];
}

function createFeatureSection({ features: pairs, feature_count: total }) {
  const listed = createPropertyList(pairs.map(([name, value]) => [name || "vector", value]));
  return (
    total > 0 && [
      createHeading("Features"),
      listed,
      total > pairs.length && createHint(`and ${formatCount(total - pairs.length)} more`),
    ]
  );
}

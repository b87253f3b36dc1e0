// The active-learning queue: the unlabelled nodes whose labels would be most informative.

import { ApiError, coalesceCalls, requestGraph } from "./api.js";
import { getClassColour } from "./appearance.js";
import {
  createButton,
  createElement,
  createHint,
  createSwatch,
  formatCountWithNoun,
  getById,
  updateChildren,
} from "./dom.js";
import { navigateToNode } from "./search.js";
import { state, subscribe } from "./store.js";

const MAX_SUGGESTION_COUNT = 15;
const REFRESH_INTERVAL_MS = 10_000; // ranking reads every node, and a list that keeps moving is hard to click

let list = createHint("Loading…");
let timer = null;

const loadSuggestions = coalesceCalls(async () => {
  clearTimeout(timer);
  timer = null;
  if (state.tab !== "queue") return;
  try {
    const suggestions = await requestGraph("/worth-labelling", { query: { limit: MAX_SUGGESTION_COUNT } });
    list = suggestions.length
      ? createElement("ol.queue", {}, suggestions.map(createRow))
      : createHint("No unlabelled node is left.");
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    list = createElement("p.error", {}, error.message);
  }
  render();
});

export function initQueuePanel() {
  let hasDrawn = false;
  subscribe(["tab", "safe"], () => hasDrawn && loadSuggestions());
  subscribe(["drawing"], () => {
    if (hasDrawn) timer ??= setTimeout(loadSuggestions, REFRESH_INTERVAL_MS);
    else loadSuggestions();
    hasDrawn = true;
  });
  render();
}

function render() {
  const description = createHint(
    "The model is unsure of these nodes and of those around them, so their labels would teach it most.",
  );
  updateChildren(getById("queue"), createElement("h2", {}, "Most worth labelling"), description, list);
}

function createRow({ id, label, uncertainty, degree }) {
  const prediction = createElement(
    "span.predicted-class",
    {},
    createSwatch(getClassColour(label)),
    createElement("span.name", {}, label ?? "No prediction"),
  );
  const details = createElement(
    "small",
    {},
    `${Math.round(100 * uncertainty)}% unsure · ${formatCountWithNoun(degree, "edge")}`,
  );
  return createElement(
    "li",
    {},
    createButton([createElement("span.name", {}, id), prediction, details], () => navigateToNode(id)),
  );
}

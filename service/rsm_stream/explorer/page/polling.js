// Polls the service: its status every second, and the drawn nodes when anything has changed.

import { ApiError, coalesceCalls, requestGraph, requestJson } from "./api.js";
import { getById, setOptions, showToast } from "./dom.js";
import { setState, state, subscribe } from "./store.js";

const POLL_INTERVAL_MS = 1000;
const MIN_REDRAW_INTERVAL_MS = 1800;
const REQUEST_TIMEOUT_MS = 10_000;

let graphs = null;
let drawnVersion = null;
let drawnAt = -Infinity;

const getVersion = (status) => status && `${status.events} ${status.predictions} ${status.at_rest}`;
const requireApiError = (error) => {
  if (error instanceof ApiError) return error;
  throw error;
};

const refreshView = coalesceCalls(async () => {
  const { sample, expanded, drawing } = state;
  const version = getVersion(state.status);
  const retainedIds = drawing?.sample === sample ? drawing.nodes.keys() : [];
  const ids = [...new Set([state.node, ...state.evidence, ...state.selection, ...retainedIds])]
    .filter(Boolean)
    .slice(0, 5000);
  try {
    const response = await requestGraph("/drawing", { body: { ids, sample, expand: Object.fromEntries(expanded) } });
    [drawnVersion, drawnAt] = [version, performance.now()];
    const nodes = new Map(response.nodes.map((node) => [node.id, node]));
    const edges = response.edges.map(([src, dst, type]) => ({
      src: response.nodes[src].id,
      dst: response.nodes[dst].id,
      ...response.types[type],
    }));
    setState({ drawing: { ...response, nodes, edges, sample } });
  } catch (error) {
    [drawnVersion, drawnAt] = [null, -Infinity];
    // The next poll reports these statuses.
    if (![0, 401, 404, 503].includes(requireApiError(error).status)) showToast(error.message);
  }
});

const loadNodeStatistics = coalesceCalls(async () => {
  if (!state.drawing || !["core", "triangles"].includes(state.size)) return;
  try {
    const { places } = await requestGraph("/statistics", { body: { ids: [...state.drawing.nodes.keys()] } });
    setState({ nodeStatistics: new Map(Object.entries(places)) });
  } catch (error) {
    showToast(requireApiError(error).message);
  }
});

async function loadGraphNames(signal) {
  ({ graphs } = await requestJson("v1/graphs", { signal }));
  if (!state.graph) setState({ graph: graphs[0] });
  setOptions(
    getById("graphs"),
    graphs.map((name) => [name, name]),
    state.graph,
  );
}

export const pollStatus = coalesceCalls(async () => {
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  try {
    if (!graphs) await loadGraphNames(signal);
    setState({ status: await requestGraph("", { signal }), pollError: null });
  } catch (error) {
    setState({ pollError: requireApiError(error) });
    return;
  }
  const isStale = getVersion(state.status) !== drawnVersion && performance.now() - drawnAt > MIN_REDRAW_INTERVAL_MS;
  if (!state.status.problem && isStale) refreshView();
});

/** Bypasses MIN_REDRAW_INTERVAL_MS, after this page has posted an event. */
export function scheduleRedraw() {
  drawnAt = -Infinity;
  setTimeout(pollStatus, 200);
}

/** Resolves once the first view request has been sent, or has failed. */
export async function requestInitialView() {
  try {
    if (!state.graph) await loadGraphNames(AbortSignal.timeout(REQUEST_TIMEOUT_MS));
    drawnAt = performance.now();
    refreshView();
  } catch (error) {
    requireApiError(error); // the first poll gets the same error, and reports it
  }
}

export function startPolling() {
  const isDrawn = (id) => !id || state.drawing?.nodes.has(id);
  subscribe(["expanded", "sample"], refreshView);
  subscribe(["node", "evidence"], () => [state.node, ...state.evidence].every(isDrawn) || refreshView());
  subscribe(["drawing", "size"], loadNodeStatistics);
  getById("graphs").onchange = (event) => (location.hash = new URLSearchParams({ graph: event.target.value }));
  setInterval(() => document.hidden || pollStatus(), POLL_INTERVAL_MS);
  pollStatus();
}

// The application state, and subscriptions to its keys.

/** The state that the URL stores. The keys are parameters of shared links, so they must not change. */
export const DEFAULT_VIEW = {
  graph: "",
  colour: "class",
  size: "degree",
  safe: false,
  source: "live",
  tab: "node",
  node: "",
  sample: true,
  expanded: [], // pairs of an id and how many of its neighbours to draw
  isolated: "", // the legend's class filter
  selection: [],
  camera: [],
  choice: {}, // how the trial differs from production
};

export const state = {
  ...DEFAULT_VIEW,
  pollError: null, // the ApiError of the last poll
  status: null,
  drawing: null,
  nodeStatistics: new Map(), // cores and triangles, by id
  details: null, // of `node`
  evidence: new Set(), // the ids to highlight
  trial: null,
  trialError: null,
  fitting: false,
};

const listeners = [];

export function subscribe(keys, listener) {
  listeners.push({ keys, listener });
}

export function setState(changes) {
  const changed = Object.keys(changes).filter((key) => state[key] !== changes[key]);
  Object.assign(state, changes);
  for (const { keys, listener } of listeners) if (keys.some((key) => changed.includes(key))) listener();
}

/** Adds node `id` to the view, with up to `neighbourCount` neighbours. */
export function expandNode(id, neighbourCount) {
  const expanded = new Map(state.expanded);
  if (expanded.get(id) >= neighbourCount) return;
  setState({ expanded: [...expanded.set(id, neighbourCount)].slice(-200) });
}

export const openNode = (id) => setState({ node: id, tab: "node" });

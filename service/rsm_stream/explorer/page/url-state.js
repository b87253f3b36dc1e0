// Stores the view state in the URL fragment, which a browser never sends to the server.

import { DEFAULT_VIEW, state, subscribe } from "./store.js";

const MAX_SELECTION_ID_COUNT = 3000;
const createEnumValidator =
  (...values) =>
  (value) =>
    values.includes(value);
const isString = (value) => typeof value === "string";
const VALIDATORS = {
  colour: createEnumValidator("class", "entropy"),
  size: createEnumValidator("degree", "core", "triangles", "wrong"),
  source: createEnumValidator("live", "trial"),
  tab: createEnumValidator("node", "queue", "model", "selection"),
  safe: createEnumValidator(true, false),
  sample: createEnumValidator(true, false),
  expanded: (pairs) =>
    pairs.length <= 200 &&
    pairs.every(([id, neighbourCount]) => isString(id) && Number.isInteger(neighbourCount) && neighbourCount >= 0),
  selection: (ids) => ids.every(isString),
  camera: (numbers) => numbers.length === 3 && numbers.every(Number.isFinite) && numbers[2] > 0,
  choice: (choice) => choice.constructor === Object && (choice.ignored ?? []).every(isString),
};

/** A truncated or invalid parameter keeps its default. */
export function parseUrlState() {
  const view = { ...DEFAULT_VIEW };
  for (const [key, text] of new URLSearchParams(location.hash.slice(1))) {
    if (!Object.hasOwn(DEFAULT_VIEW, key)) continue;
    try {
      const value = isString(DEFAULT_VIEW[key]) ? text : JSON.parse(text);
      if (VALIDATORS[key]?.(value) ?? true) view[key] = value;
    } catch {}
  }
  return view;
}

export function buildViewUrl() {
  const parameters = new URLSearchParams();
  const view = { ...state, selection: state.selection.slice(0, MAX_SELECTION_ID_COUNT) };
  for (const key of Object.keys(DEFAULT_VIEW)) {
    const text = JSON.stringify(view[key]);
    if (text !== JSON.stringify(DEFAULT_VIEW[key])) parameters.set(key, isString(view[key]) ? view[key] : text);
  }
  return new URL(`#${parameters}`, location).href;
}

export function initUrlSync() {
  let timer;
  subscribe(Object.keys(DEFAULT_VIEW), () => {
    clearTimeout(timer); // debounced, because browsers rate-limit history updates
    timer = setTimeout(() => history.replaceState(null, "", buildViewUrl()), 200);
  });
  addEventListener("hashchange", () => location.reload());
}

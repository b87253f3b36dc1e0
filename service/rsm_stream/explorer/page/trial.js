// Requests a trial whenever the choice of model changes, or the view needs one.

import { cancelPrevious, requestGraph } from "./api.js";
import { setState, state, subscribe } from "./store.js";

let production;
let copyId = null;

export async function fetchProductionSettings() {
  return (production ??= await requestGraph("/settings"));
}

export async function requestTrial(ids, signal, extraFields = {}) {
  const { model } = await fetchProductionSettings();
  const { choice } = state;
  const trial = await requestGraph("/trials", {
    body: { model, ...choice, ids, copy: copyId, ...extraFields },
    signal,
  });
  return { ...trial, target: choice.target ?? null, guesses: new Map(Object.entries(trial.guesses)) };
}

const runTrial = cancelPrevious(
  async (signal) => {
    setState({ fitting: true });
    const trial = await requestTrial([...state.drawing.nodes.keys()], signal);
    copyId = trial.copy;
    setState({ trial, trialError: null, fitting: false });
  },
  (error) => setState({ trial: null, trialError: error.message, fitting: false }),
);

export function refitTrial({ freshCopy = false } = {}) {
  if (freshCopy) copyId = null;
  return state.drawing?.nodes.size ? runTrial() : undefined;
}

export const isMisclassified = (prediction) => prediction?.truth != null && prediction.truth !== prediction.label;

export function initTrials() {
  const isNeeded = () => state.tab === "model" || state.source === "trial" || state.size === "wrong";
  subscribe(["choice"], refitTrial);
  subscribe(
    ["tab", "source", "size", "drawing"],
    () => isNeeded() && !state.trial && !state.fitting && !state.trialError && refitTrial(),
  );
}

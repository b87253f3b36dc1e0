// Computes each node's colour and size from the view state.

import { state } from "./store.js";
import { isMisclassified } from "./trial.js";

const DEFAULT_PALETTE = [
  "#4c78c8",
  "#ee9a3a",
  "#4c9f8f",
  "#d9606a",
  "#9472c4",
  "#8bb84f",
  "#e68fc0",
  "#a87c5f",
  "#62bfe0",
  "#d4bd3c",
];
// The Okabe-Ito palette. Further classes share OVERFLOW_COLOUR, and the legend's class filter distinguishes them.
const COLOUR_BLIND_PALETTE = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000"];
const OVERFLOW_COLOUR = "#7d8590";
// The colour-blind ramp has monotonic luminance, so it is readable without hue.
const DEFAULT_RAMP = ["#a9c6e2", "#eda14a", "#d1495b", "#5b1646"];
const COLOUR_BLIND_RAMP = ["#e6d66a", "#a59c74", "#575d6d", "#00224e"];

export const NO_PREDICTION_COLOUR = "#c3cad4";
export const UNCLASSIFIED_COLOUR = "#ffffff";
export const TEXT_COLOUR = "#1c2533";
export const ACCENT_COLOUR = "#2f5fd0";

const paletteIndicesByTarget = new Map();

export const isTrialShown = () => state.source === "trial" && state.trial !== null;
export const getDisplayedClasses = () =>
  orderClasses(isTrialShown() && state.trial.target !== null ? state.trial.classes : state.drawing.classes);
export const getEntropyRamp = () => (state.safe ? COLOUR_BLIND_RAMP : DEFAULT_RAMP);

/** Sorts by name if the palette has enough colours. Otherwise keeps the size order, so large classes get their own. */
const orderClasses = (names) => (names.length > COLOUR_BLIND_PALETTE.length ? names : names.toSorted());

/** A class keeps its colour when others appear. */
export function getClassColour(name, target = null) {
  if (name == null) return NO_PREDICTION_COLOUR;
  if (!paletteIndicesByTarget.has(target)) paletteIndicesByTarget.set(target, new Map());
  const paletteIndices = paletteIndicesByTarget.get(target);
  if (!paletteIndices.has(name)) {
    const knownClasses = target === null ? state.drawing?.classes : state.trial?.classes;
    for (const other of [...orderClasses(knownClasses ?? []), name])
      if (!paletteIndices.has(other)) paletteIndices.set(other, paletteIndices.size);
  }
  const index = paletteIndices.get(name);
  if (state.safe) return COLOUR_BLIND_PALETTE[index] ?? OVERFLOW_COLOUR;
  return (
    DEFAULT_PALETTE[index] ??
    interpolateColours(
      [DEFAULT_PALETTE[index % 10], DEFAULT_PALETTE[(index + Math.floor(index / 10)) % 10], TEXT_COLOUR],
      0.25 + (index % 3) / 5,
    )
  );
}

export const getDisplayedColour = (name) => getClassColour(name, isTrialShown() ? state.trial.target : null);

/** Interpolates linearly along `colours`, for `fraction` in [0, 1]. */
export function interpolateColours(colours, fraction) {
  const position = Math.max(0, Math.min(fraction, 1)) * (colours.length - 1);
  const lowerIndex = Math.min(Math.floor(position), colours.length - 2);
  const parseChannel = (colour, start) => parseInt(colour.slice(start, start + 2), 16);
  const mixed = [1, 3, 5].map((start) => {
    const [from, to] = [parseChannel(colours[lowerIndex], start), parseChannel(colours[lowerIndex + 1], start)];
    return Math.round(from + (position - lowerIndex) * (to - from))
      .toString(16)
      .padStart(2, "0");
  });
  return `#${mixed.join("")}`;
}

/** The label, entropy and `given` of the model that is shown. */
export function getDisplayedPrediction(node) {
  if (!isTrialShown()) return node;
  return state.trial.guesses.get(node.id) ?? { label: null, entropy: null, given: false };
}

export function getNodeColour(node) {
  if (!node.classified) return UNCLASSIFIED_COLOUR;
  const { label, entropy } = getDisplayedPrediction(node);
  if (state.colour === "class") return getDisplayedColour(label);
  return entropy == null ? NO_PREDICTION_COLOUR : interpolateColours(getEntropyRamp(), entropy);
}

export function getSizeMetric(node) {
  if (state.size === "degree") return node.degree;
  if (state.size === "wrong") return Number(isMisclassified(state.trial?.guesses.get(node.id)));
  return state.nodeStatistics.get(node.id)?.[state.size] ?? 0;
}

/** Returns a function from a node to its radius. `areaPerNode` is in square pixels. */
export function createSizeScale(nodes, areaPerNode) {
  const maxMetric = Math.max(state.size === "degree" ? 20 : 1, ...nodes.map(getSizeMetric));
  const baseRadius = Math.min(1.3 + Math.sqrt(areaPerNode) / 13, 6.5);
  // Degrees and triangles have a long tail, so the largest can be large without crowding the rest.
  const [growth, power] = state.size === "degree" || state.size === "triangles" ? [2.2, 0.7] : [1.2, 1.5];
  return (node) => baseRadius * (node.classified ? 1 : 0.7) * (1 + growth * (getSizeMetric(node) / maxMetric) ** power);
}

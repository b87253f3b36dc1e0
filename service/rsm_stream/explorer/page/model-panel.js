// The model panel: the trial form, the held-out scores and the settings export.

import { cancelPrevious, requestGraph, requestJson } from "./api.js";
import { createCalibrationChart, createConfusionMatrix } from "./charts.js";
import {
  createButton,
  createElement,
  createHeading,
  createHint,
  formatCount,
  formatCountWithNoun,
  formatDuration,
  formatPercent,
  getById,
  showToast,
  updateChildren,
} from "./dom.js";
import { ModelForm } from "./model-form.js";
import { state, subscribe } from "./store.js";
import { fetchProductionSettings, refitTrial } from "./trial.js";

const [summary, controls, charts] = [
  createElement("div", { id: "trial-summary" }),
  createElement("div"),
  createElement("div", { id: "charts" }),
];
let form = null;

const loadForm = cancelPrevious(
  async (signal) => {
    const [openApi, production] = await Promise.all([
      requestJson("openapi.json", { signal }),
      fetchProductionSettings(),
    ]);
    form = new ModelForm(openApi.components.schemas, production);
    updateChildren(controls, form.element);
    render();
  },
  (error) => showToast(error.message),
);

export function initModelPanel() {
  updateChildren(getById("model"), summary, controls, charts);
  subscribe(["tab", "drawing"], () => state.tab === "model" && state.drawing && !form && loadForm());
  subscribe(["tab", "trial", "trialError", "fitting", "choice", "safe"], render);
  render();
}

function render() {
  const { trial, trialError, fitting } = state;
  form?.render();
  getById("model").setAttribute("aria-busy", fitting);
  if (trial) {
    updateChildren(summary, createScores(trial.overall), describeTrial(trial));
    const matrix = [createHeading("Confusion"), createConfusionMatrix(trial.overall, trial)];
    updateChildren(
      charts,
      matrix,
      createHeading("Calibration"),
      createCalibrationChart(trial.overall),
      createExportSection(),
    );
  } else {
    const failure = [
      createElement("p.error", {}, `No trial: ${trialError}.`),
      createButton("Try again", () => refitTrial({ freshCopy: true })),
    ];
    const placeholder = fitting
      ? "Fitting a copy of the graph. The first trial takes a few seconds…"
      : "A trial starts once the graph has nodes.";
    updateChildren(summary, trialError && !fitting ? failure : createHint(placeholder));
    updateChildren(charts);
  }
}

function createScores(scores) {
  const createScore = (name, text) =>
    createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, text));
  const others = [
    createScore("Macro F1", formatPercent(scores.macro_f1)),
    createScore("Calibration error", formatPercent(scores.calibration_error)),
  ];
  return createElement("dl.scores", {}, createScore("Held-out accuracy", formatPercent(scores.accuracy)), others);
}

function describeTrial({ overall, whole, nodes, presumed }) {
  const subject = whole
    ? "a copy of the graph"
    : `a sample of ${formatCountWithNoun(nodes, "node")}, so production may score otherwise`;
  return createHint(
    `${formatCountWithNoun(overall.known, "label")} known, ${formatCount(overall.held_out)} hidden. `,
    `Fitted in ${formatDuration(overall.seconds)} on ${subject}. `,
    presumed !== null && `Unlabelled nodes are scored as ${presumed}. `,
    createButton("Copy afresh", () => refitTrial({ freshCopy: true }), { class: "link" }),
  );
}

function createExportSection() {
  if (!form) return null;
  if (!form.canBeServed) return createHint(`${form.model} is a baseline, which the service does not run.`);
  const { target, ignored, attributes } = state.choice;
  const caveat =
    (target || ignored?.length || attributes === false) &&
    " What to predict and which features to use are not settings: choose them in the events that you send.";
  const download = createButton("Export rsm.toml", exportSettings, { class: "primary", disabled: state.fitting });
  return createElement(
    "div.export",
    {},
    download,
    createHint("Trials never change production. Restart it with this file to adopt one.", caveat || null),
  );
}

async function exportSettings() {
  try {
    const file = await requestGraph("/settings-file", {
      body: { model: form.model, settings: form.settings },
      as: "blob",
    });
    const href = URL.createObjectURL(file);
    createElement("a", { href, download: "rsm.toml" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    showToast(error.message);
  }
}

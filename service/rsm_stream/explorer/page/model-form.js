// The controls of a trial. Their options, limits and help come from the OpenAPI document.

import { createButton, createElement, formatCount, setOptions, updateChildren } from "./dom.js";
import { setState, state } from "./store.js";

const MAX_SHOWN_FEATURE_COUNT = 60;
const SEARCH_OPTION = [JSON.stringify(null), "search"];

// Titles in display order. A tunable setting that is not listed is titled by its name.
const SETTING_TITLES = {
  similarity: "Similarity",
  sigma: "Width σ",
  polynomial_degree: "Degree",
  similarity_offset: "Offset",
  alpha: "α, labelled neighbours",
  beta: "β, unlabelled neighbours",
  feature_norm: "Normalise features",
  node_norm: "Normalise nodes",
  semi_supervised: "Semi-supervision",
  graphlets: "Graphlet features",
  inference: "Relational features",
  prior: "Prior",
};
// Settings that apply only to certain similarity functions.
const REQUIRED_SIMILARITIES = { polynomial_degree: ["polynomial"], similarity_offset: ["polynomial", "sigmoid"] };
// sigma is in feature units, so a change to any of these invalidates a value that the search selected.
const SIGMA_DEPENDENCIES = ["similarity", "feature_norm", "node_norm", "graphlets", "inference"];

const updateChoice = (changes) => setState({ choice: { ...state.choice, ...changes }, source: "trial", isolated: "" });
const createField = (title, control, help) =>
  createElement("label.field", { title: help }, createElement("span", {}, title), control);

export class ModelForm {
  #controls = new Map();
  #model = createElement("select", {
    name: "model",
    onchange: ({ target }) => updateChoice({ model: target.value, settings: {} }),
  });
  #target = createElement("select", {
    name: "target",
    onchange: ({ target }) => updateChoice({ target: target.value || null, settings: this.#userSettings }),
  });
  #knownText = createElement("output");
  #knownInput = createElement("input", { name: "known", type: "range", min: 0.02, max: 0.98, step: 0.02 });
  #filter = createElement("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter features",
    oninput: () => this.render(),
  });
  #summary = createElement("summary");
  #features = createElement("div.features");
  #plainModelHint = createElement(
    "p.hint.wide",
    {},
    "α, β, normalisation and semi-supervision belong to the paper’s model. ",
  );
  #searchButton = createButton("Search again", () => updateChoice({ settings: (this.#userSettings = {}) }), {
    class: "link wide",
  });
  #userSettings = { ...state.choice.settings }; // excludes the values that the search selected

  constructor(schemas, production) {
    this.production = production;
    this.schemas = schemas;
    this.modelSchema = schemas.TrialRequest.properties.model;
    const tunableNames = Object.values(this.modelSchema["x-tunable-settings"]).flat();
    const settingNames = new Set([...Object.keys(SETTING_TITLES), ...tunableNames]);
    setOptions(
      this.#model,
      this.modelSchema.enum.map((name) => [name, name]),
    );
    this.#model.addEventListener("change", () => (this.#userSettings = {}));
    this.#knownInput.oninput = () => this.#renderKnownFraction();
    this.#knownInput.onchange = () => updateChoice({ known: this.#knownInput.valueAsNumber });
    this.#plainModelHint.append(
      createButton("Try rsm-plain", () => updateChoice({ model: "rsm-plain" }), { class: "link" }),
    );
    const allButton = createButton("All", () => updateChoice({ attributes: true, ignored: [] }));
    const noneButton = createButton("None", () => updateChoice({ attributes: false, ignored: [] }));
    this.element = createElement(
      "div.form",
      {},
      createField("Model", this.#model),
      createField("Predict", this.#target),
      createField(
        ["Labels known: ", this.#knownText],
        this.#knownInput,
        schemas.TrialRequest.properties.known.description,
      ),
      [...settingNames].map((name) => this.#createSettingField(name)),
      this.#plainModelHint,
      this.#searchButton,
      createElement(
        "details.wide",
        {},
        this.#summary,
        createElement("div.row", {}, this.#filter, allButton, noneButton),
        this.#features,
      ),
    );
  }

  get model() {
    return state.choice.model ?? this.production.model;
  }

  /** The applicable settings, with the values that the last trial used. */
  get settings() {
    const values = this.#getValues();
    return Object.fromEntries(
      [...this.#controls.keys()].filter((name) => this.#isApplicable(name, values)).map((name) => [name, values[name]]),
    );
  }

  get canBeServed() {
    return this.schemas.GraphSettings.properties.model.enum.includes(this.model);
  }

  render() {
    const values = this.#getValues();
    this.#model.value = this.model;
    this.targets = state.trial?.targets ?? this.targets ?? [];
    setOptions(
      this.#target,
      [["", "the label"], ...this.targets.map((name) => [name, name])],
      state.choice.target ?? "",
    );
    if (document.activeElement !== this.#knownInput)
      this.#knownInput.value = state.choice.known ?? this.schemas.TrialRequest.properties.known.default;
    this.#renderKnownFraction();
    for (const [name, control] of this.#controls) {
      control.parentElement.hidden = !this.#isApplicable(name, values);
      if (control.matches("select")) control.value = JSON.stringify(values[name]);
      else if (control !== document.activeElement)
        control.value = values[name] === null ? "" : Number(Number(values[name]).toPrecision(4));
    }
    this.#plainModelHint.hidden = this.model !== "rsm";
    this.#searchButton.hidden = !this.modelSchema["x-models-with-search"].includes(this.model);
    this.#renderFeatures();
  }

  #isApplicable(name, { model, similarity }) {
    const isTunable = this.modelSchema["x-tunable-settings"][model]?.includes(name);
    return isTunable && (REQUIRED_SIMILARITIES[name]?.includes(similarity) ?? true);
  }

  #getValues() {
    const searched = state.fitting ? {} : state.trial?.settings;
    return { ...this.production, ...state.choice.settings, ...searched, model: this.model };
  }

  #createSettingField(name) {
    const schema = this.schemas.GraphSettings.properties[name];
    const variants = schema.anyOf ?? [schema];
    const [variant, canBeSearched] = [variants.find(({ type }) => type !== "null"), variants.length > 1];
    const options =
      variant.type === "boolean"
        ? [
            ["true", "on"],
            ["false", "off"],
          ]
        : variant.enum?.map((value) => [JSON.stringify(value), value]);
    const limits = { min: variant.minimum, max: variant.maximum, step: variant.type === "integer" ? 1 : "any" };
    const control = options
      ? createElement("select", { name })
      : createElement("input", { name, type: "number", ...limits, placeholder: "search", required: !canBeSearched });
    if (options) setOptions(control, canBeSearched ? [SEARCH_OPTION, ...options] : options);
    control.onchange = () => {
      if (!control.reportValidity()) return;
      this.#userSettings[name] = options
        ? JSON.parse(control.value)
        : control.value === ""
          ? null
          : control.valueAsNumber;
      const settings = { ...this.settings, [name]: this.#userSettings[name] };
      if (SIGMA_DEPENDENCIES.includes(name)) settings.sigma = this.#userSettings.sigma ?? this.production.sigma;
      updateChoice({ settings });
    };
    this.#controls.set(name, control);
    return createField(SETTING_TITLES[name] ?? name, control, schema.description.replace(/^rsm-plain: /, ""));
  }

  #renderKnownFraction() {
    this.#knownText.value = `${Math.round(100 * this.#knownInput.valueAsNumber)}%`;
  }

  #getIgnoredFeatures() {
    return new Set(state.choice.attributes === false ? this.features : state.choice.ignored);
  }

  #toggleFeature(feature) {
    const ignored = this.#getIgnoredFeatures();
    if (!ignored.delete(feature)) ignored.add(feature);
    updateChoice({ attributes: true, ignored: [...ignored] });
  }

  #renderFeatures() {
    this.features = state.trial?.features ?? this.features ?? [];
    const names = this.features.filter((name) => name !== state.choice.target);
    const ignored = this.#getIgnoredFeatures();
    const matching = names.filter((name) => name.toLowerCase().includes(this.#filter.value.toLowerCase()));
    const checkboxes = matching.slice(0, MAX_SHOWN_FEATURE_COUNT).map((name) => {
      return createButton(name || "the vector", () => this.#toggleFeature(name), {
        role: "checkbox",
        "aria-checked": String(!ignored.has(name)),
      });
    });
    const usedCount = names.filter((name) => !ignored.has(name)).length;
    this.#summary.textContent = `Features: ${formatCount(usedCount)} of ${formatCount(names.length)}`;
    updateChildren(
      this.#features,
      checkboxes,
      matching.length > checkboxes.length &&
        createElement("small", {}, `and ${formatCount(matching.length - checkboxes.length)} more`),
    );
  }
}

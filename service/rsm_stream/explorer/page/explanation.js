// An explanation's channels, neighbours, similar nodes and features, as rows of bars.

import { getClassColour } from "./appearance.js";
import { createBar, createButton, createElement, createHeading, createHint, createSwatch } from "./dom.js";
import { navigateToNode } from "./search.js";

const SIMILARITY_COLOUR = "#8591a3";
const CHANNEL_TITLES = {
  own: "Its own features",
  neighbourhood: "Its neighbourhood",
  collective: "Labels nearby",
  similarity: "Similar nodes",
  relations: "Kinds of edge",
};

const formatWeight = (weight) => `${weight < 0 ? "−" : "+"}${Math.abs(weight).toFixed(2)}`;
const createText = (text) => createElement("span", { title: text }, text);

function createNodeLink({ id, label, given = true }) {
  const dot = createSwatch(getClassColour(label));
  dot.classList.toggle("given", given);
  return [
    dot,
    createButton(id, () => navigateToNode(id), { class: "link", title: `${id}: ${label ?? "no prediction"}` }),
  ];
}

const createFeatureName = ({ name, of }) => createText(of === "neighbours" ? `${name}, nearby` : name);

/** Each bar has the colour of the class that its weight supports. */
function createWeightSection(favoured, versus, title, entries, createName) {
  const maxWeight = Math.max(...entries.map(({ weight }) => Math.abs(weight)), 1e-9);
  const rows = entries.map((entry) =>
    entry.weight === null
      ? createBar(createName(entry), null, null, "")
      : createBar(
          createName(entry),
          Math.abs(entry.weight) / maxWeight,
          getClassColour(entry.weight < 0 ? versus : favoured),
          formatWeight(entry.weight),
        ),
  );
  return rows.length > 0 && [createHeading(title), rows];
}

export function createExplanation({ favoured, versus, channels, neighbours, similar, features, note }) {
  const createSection = createWeightSection.bind(null, favoured, versus);
  return [
    createSection("Why", channels, ({ name }) => createText(CHANNEL_TITLES[name] ?? name)),
    channels.length > 0 &&
      createHint(
        "In log odds: + speaks for ",
        createElement("b", {}, favoured),
        ", and − for ",
        createElement("b", {}, versus),
        ".",
      ),
    note && createHint(note),
    createSection("Neighbours that weighed most", neighbours, createNodeLink),
    similar.length > 0 && createHeading("Similar labelled nodes"),
    similar.map((node) =>
      createBar(createNodeLink(node), Math.max(node.similarity, 0), SIMILARITY_COLOUR, node.similarity.toFixed(2)),
    ),
    createSection("Informative features", features, createFeatureName),
  ];
}

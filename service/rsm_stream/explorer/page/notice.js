// The overlay for the error, loading and empty states, and the token prompt.

import { hasToken, setToken } from "./api.js";
import { createButton, createElement, getById, updateChildren } from "./dom.js";
import { pollStatus } from "./polling.js";
import { setState, state, subscribe } from "./store.js";

const createCard = (title, ...children) => createElement("div.card", {}, createElement("h2", {}, title), children);
const createParagraph = (...text) => createElement("p", {}, text);

export function initNotices(canDraw) {
  const getTokenCard = createTokenForm();
  subscribe(["pollError", "status", "drawing"], () => {
    const notice = state.pollError?.status === 401 ? getTokenCard() : createNotice(state, canDraw);
    updateChildren(getById("notice"), notice);
    getById("notice").hidden = !notice;
  });
}

function createNotice({ pollError, status, drawing, graph }, canDraw) {
  if (pollError?.status === 404)
    return createCard(
      "No such graph",
      createParagraph(`${pollError.message}.`),
      createParagraph("Choose one from the menu above."),
    );
  if (pollError) {
    const instructions = createParagraph(
      "Check that the service is running and that you can reach it. This page tries again every second.",
    );
    return createCard("Disconnected", createParagraph(pollError.message), instructions);
  }
  if (status?.problem)
    return createCard(
      "Waiting for the graph",
      createParagraph(`${status.problem}.`),
      createParagraph("It will appear here once this worker runs it."),
    );
  if (!drawing) return createCard("Loading the graph…");
  if (drawing.total === 0) {
    const events = new URL(`v1/graphs/${graph}/events`, location);
    const token = hasToken() ? ' -H "Authorization: Bearer $RSM_HTTP_TOKEN"' : "";
    const command = createElement("code", {}, `rsm generate | curl${token} --data-binary @- ${events}`);
    return createCard(
      "This graph is empty",
      createParagraph("Nodes appear as their events arrive. To try it with a generated graph, run:"),
      command,
    );
  }
  if (drawing.nodes.size === 0)
    return createCard(
      "These nodes are gone",
      createButton("Back to the overview", () => setState({ sample: true })),
    );
  if (!canDraw)
    return createCard(
      "This browser cannot draw the graph",
      createParagraph("Turn on WebGL, or use another browser. Search and the panels work without it."),
    );
  return null;
}

/** The form is created once, so that a re-render after a poll does not clear the input. */
function createTokenForm() {
  const input = createElement("input", {
    type: "password",
    "aria-label": "Token",
    autocomplete: "off",
    required: true,
  });
  const instructions = createParagraph();
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(input.value.trim());
    pollStatus();
  };
  const card = createCard(
    "This service needs a token",
    instructions,
    createElement("form.row", { onsubmit }, input, createElement("button.primary", {}, "Connect")),
  );
  return () => {
    instructions.textContent = hasToken()
      ? "That token was refused. Enter the service’s RSM_HTTP_TOKEN."
      : "Enter its RSM_HTTP_TOKEN. Only this tab keeps it.";
    return card;
  };
}

// Finds nodes by id in the whole graph, and draws the chosen one with its neighbours.

import { cancelPrevious, requestGraph } from "./api.js";
import { createButton, createHint, getById, showToast, updateChildren } from "./dom.js";
import { EXPANSION_STEP } from "./graph-view.js";
import { expandNode, openNode } from "./store.js";

export function navigateToNode(id) {
  expandNode(id, EXPANSION_STEP);
  openNode(id);
}

export function initSearch() {
  const [form, matches] = [getById("search"), getById("matches")];
  const input = form.querySelector("input");
  let timer;

  const selectMatch = (id) => {
    matches.hidden = true;
    navigateToNode(id);
  };
  const runSearch = cancelPrevious(
    async (signal) => {
      const text = input.value;
      matches.hidden = !text.trim();
      if (!text.trim()) return updateChildren(matches);
      const { ids, complete } = await requestGraph("/search", { query: { text }, signal });
      const emptyMessage = complete ? "No id contains that." : "No match. In a graph this large, type the whole id.";
      updateChildren(
        matches,
        ids.length ? ids.map((id) => createButton(id, () => selectMatch(id))) : createHint(emptyMessage),
      );
    },
    (error) => {
      updateChildren(matches);
      showToast(error.message);
    },
  );

  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(runSearch, 200);
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    clearTimeout(timer);
    updateChildren(matches);
    await runSearch();
    matches.querySelector("button")?.click();
  };
  form.onkeydown = (event) => {
    const focusTargets = [input, ...matches.querySelectorAll("button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") matches.hidden = true;
    if (!step) return;
    event.preventDefault();
    focusTargets[focusTargets.indexOf(document.activeElement) + step]?.focus();
  };
  addEventListener("pointerdown", ({ target }) => form.contains(target) || (matches.hidden = true));
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, select")) return;
    event.preventDefault();
    input.select();
  });
}

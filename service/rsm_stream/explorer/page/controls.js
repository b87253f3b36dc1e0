// The view controls, the tab list, and camera navigation by button or keyboard.

import { getById, showToast } from "./dom.js";
import { buildViewUrl } from "./url-state.js";
import { setState, state, subscribe } from "./store.js";

const TABS = ["node", "queue", "model", "selection"];

export function initControls() {
  for (const key of ["colour", "source"])
    getById(key).onchange = ({ target }) => setState({ [key]: target.value, isolated: "" });
  // Misclassification needs held-out labels, which only a trial has.
  getById("size").onchange = ({ target }) =>
    setState({ size: target.value, ...(target.value === "wrong" && { source: "trial" }) });
  getById("safe").onchange = ({ target }) => setState({ safe: target.checked });
  getById("copy-link").onclick = copyLink;
  for (const [index, tab] of TABS.entries()) {
    getById(`tab-${tab}`).onclick = () => setState({ tab });
    getById(`tab-${tab}`).onkeydown = ({ key }) => {
      const step = { ArrowLeft: TABS.length - 1, ArrowRight: 1 }[key];
      if (!step) return;
      setState({ tab: TABS[(index + step) % TABS.length] });
      getById(`tab-${state.tab}`).focus();
    };
  }
  subscribe(["colour", "size", "source", "safe", "tab", "trial"], render);
  render();
}

function render() {
  for (const key of ["colour", "size", "source"]) getById(key).value = state[key];
  getById("safe").checked = state.safe;
  getById("source-choice").hidden = !state.trial;
  for (const tab of TABS) {
    getById(tab).hidden = tab !== state.tab;
    getById(`tab-${tab}`).setAttribute("aria-selected", tab === state.tab);
    getById(`tab-${tab}`).tabIndex = tab === state.tab ? 0 : -1;
  }
}

async function copyLink() {
  try {
    await navigator.clipboard.writeText(buildViewUrl());
    showToast("Copied a link to this view.");
  } catch {
    showToast("The browser's address holds this view. Copy it from there.");
  }
}

export function initCameraControls(camera) {
  const animation = { duration: 150 };
  const createPanHandler = (right, up) => () => {
    camera.animate({ x: camera.x + 0.1 * right * camera.ratio, y: camera.y + 0.1 * up * camera.ratio }, animation);
  };
  const keyHandlers = {
    "+": (getById("zoom-in").onclick = () => camera.animatedZoom(animation)),
    "=": () => camera.animatedZoom(animation),
    "-": (getById("zoom-out").onclick = () => camera.animatedUnzoom(animation)),
    0: (getById("zoom-fit").onclick = () => camera.animatedReset(animation)),
    ArrowLeft: createPanHandler(-1, 0),
    ArrowRight: createPanHandler(1, 0),
    ArrowUp: createPanHandler(0, 1),
    ArrowDown: createPanHandler(0, -1),
    Escape: () => setState({ node: "", selection: [], isolated: "" }),
  };
  getById("canvas").onkeydown = (event) => {
    if (!Object.hasOwn(keyHandlers, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keyHandlers[event.key]();
  };
}

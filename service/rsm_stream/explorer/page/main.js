// The entry point. Each component subscribes to keys of `state`, and re-renders when they change.

import { initBoxSelection } from "./box-select.js";
import { initCameraControls, initControls } from "./controls.js";
import { EXPANSION_STEP, GraphView } from "./graph-view.js";
import { initLegend } from "./legend.js";
import { initUrlSync, parseUrlState } from "./url-state.js";
import { requestInitialView, startPolling } from "./polling.js";
import { initModelPanel } from "./model-panel.js";
import { initNodePanel } from "./node-panel.js";
import { initNotices } from "./notice.js";
import { initQueuePanel } from "./queue-panel.js";
import { initSearch } from "./search.js";
import { initSelectionPanel } from "./selection-panel.js";
import { expandNode, setState, state } from "./store.js";
import { initStatusBar } from "./status-bar.js";
import { initTrials } from "./trial.js";

setState(parseUrlState());
if (state.node) expandNode(state.node, EXPANSION_STEP); // an alert can link to just "#node=ID"
initUrlSync();
await requestInitialView(); // a busy worker then finishes its batch while WebGL starts

export let view = null;
try {
  view = new GraphView();
} catch (error) {
  console.warn("no WebGL:", error);
}
if (view) {
  initCameraControls(view.camera);
  initBoxSelection(view);
}
initNotices(view !== null);
initControls();
initLegend();
initStatusBar();
initSearch();
initNodePanel();
initQueuePanel();
initModelPanel();
initSelectionPanel();
initTrials();
startPolling();

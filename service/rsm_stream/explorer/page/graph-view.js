// Renders the graph with sigma.js, and highlights the open node, the selection or the filtered class.

import {
  TEXT_COLOUR,
  createSizeScale,
  getDisplayedPrediction,
  getNodeColour,
  interpolateColours,
} from "./appearance.js";
import { GraphLayout, toNodeId, toNodeKey } from "./graph-layout.js";
import { getById } from "./dom.js";
import { expandNode, openNode, setState, state, subscribe } from "./store.js";

const BACKGROUND_COLOUR = "#fbfcfd";
const [EDGE_COLOUR, DIMMED_EDGE_COLOUR, HIGHLIGHTED_EDGE_COLOUR, EVIDENCE_EDGE_COLOUR] = [
  "#d0d6df",
  "#e8ecf1",
  "#8591a3",
  "#47536a",
];
const MAX_LABEL_LENGTH = 28;
const MAX_LABELLED_NODE_COUNT = 60; // above this, only nodes over a size threshold show their id
export const EXPANSION_STEP = 25;

const truncateLabel = (text) => (text.length > MAX_LABEL_LENGTH ? `${text.slice(0, MAX_LABEL_LENGTH - 1)}…` : text);

export class GraphView {
  #container = getById("canvas");
  #layout = new GraphLayout(() => this.#onLayoutConverged());
  #getRadius = () => 1;
  #pendingFocusId = state.camera.length ? "" : state.node; // a node opened from outside the canvas
  #outlinesGivenLabels = false;
  #highlightedIds = null; // null if no node is dimmed

  /** Throws if the browser has no WebGL. */
  constructor() {
    const borders = [
      { size: { value: 0.26 }, color: { attribute: "ring" } },
      { size: { fill: true }, color: { attribute: "color" } },
    ];
    this.sigma = new Sigma(this.#layout.graph, this.#container, {
      nodeProgramClasses: { ringed: Sigma.rendering.createNodeBorderProgram({ borders }) },
      edgeProgramClasses: {
        arrow: Sigma.rendering.createEdgeArrowProgram({ lengthToThicknessRatio: 4, widenessToThicknessRatio: 3.2 }),
      },
      nodeReducer: (key, position) => this.#getNodeStyle(toNodeId(key), position),
      edgeReducer: (_key, edge) => this.#getEdgeStyle(edge),
      defaultDrawNodeLabel: drawLabel,
      defaultDrawNodeHover: drawHighlight,
      zoomToSizeRatioFunction: (ratio) => ratio ** 0.35,
      labelFont: getComputedStyle(document.body).fontFamily,
      labelSize: 12,
      labelRenderedSizeThreshold: 11,
      edgeLabelFont: getComputedStyle(document.body).fontFamily,
      edgeLabelSize: 11,
      edgeLabelColor: { color: "#5b6778" },
      renderEdgeLabels: true,
      enableCameraRotation: false,
      minEdgeThickness: 1.5,
      minCameraRatio: 0.01,
      maxCameraRatio: 4,
      stagePadding: 28,
      allowInvalidContainer: true,
      zIndex: true,
    });
    this.camera = this.sigma.getCamera();
    if (state.camera.length) this.camera.setState({ x: state.camera[0], y: state.camera[1], ratio: state.camera[2] });
    this.#addListeners();
  }

  /** Returns the position of node `id`, in pixels from the canvas origin. */
  getViewportPosition(id) {
    return this.sigma.graphToViewport(this.#layout.graph.getNodeAttributes(toNodeKey(id)));
  }

  #addListeners() {
    this.sigma.on("clickNode", ({ node }) => {
      openNode(toNodeId(node));
      this.#pendingFocusId = "";
    });
    this.sigma.on("clickStage", () => setState({ node: "" }));
    this.sigma.on("doubleClickNode", (click) => {
      click.preventSigmaDefault();
      expandNode(toNodeId(click.node), (new Map(state.expanded).get(toNodeId(click.node)) ?? 0) + EXPANSION_STEP);
    });
    this.sigma.on("enterNode", () => this.#container.classList.add("on-node"));
    this.sigma.on("leaveNode", () => this.#container.classList.remove("on-node"));
    this.camera.on("updated", ({ x, y, ratio }) =>
      setState({ camera: [x, y, ratio].map((number) => Number(number.toFixed(4))) }),
    );
    new ResizeObserver(() => this.#repaint()).observe(this.#container);
    subscribe(["drawing"], () => {
      this.#layout.update(state.drawing);
      this.#container.setAttribute("aria-busy", !this.#layout.isConverged);
    });
    const styleKeys = [
      "colour",
      "size",
      "safe",
      "source",
      "tab",
      "node",
      "isolated",
      "selection",
      "evidence",
      "nodeStatistics",
      "trial",
    ];
    subscribe(["drawing", ...styleKeys], () => this.#repaint());
    subscribe(["node"], () => (this.#pendingFocusId = state.node));
    subscribe(["sample"], () => this.camera.animatedReset());
    subscribe(["details", "drawing"], () => this.#focusCamera());
  }

  #onLayoutConverged() {
    this.#container.setAttribute("aria-busy", false);
    this.#focusCamera();
  }

  /** Zooms to the open node, its neighbours and its evidence, once the layout has converged. */
  #focusCamera() {
    const [key, { graph, isConverged }] = [toNodeKey(this.#pendingFocusId), this.#layout];
    if (!isConverged || !graph.hasNode(key) || !state.sample || !state.details) return;
    this.#pendingFocusId = "";
    this.sigma.refresh();
    const keys = [
      key,
      ...graph.neighbors(key),
      ...[...state.evidence].map(toNodeKey).filter((other) => graph.hasNode(other)),
    ];
    const [centre, ...others] = keys.map((other) => this.sigma.getNodeDisplayData(other));
    const radius = Math.max(...others.map(({ x, y }) => Math.hypot(x - centre.x, y - centre.y)));
    const ratio = Math.max(2.2 * radius, 10 / Math.sqrt(graph.order));
    if (ratio < 1) this.camera.animate({ x: centre.x, y: centre.y, ratio }, { duration: 300 });
    else this.camera.animatedReset({ duration: 300 });
  }

  #repaint() {
    if (!state.drawing) return;
    const nodes = [...state.drawing.nodes.values()];
    this.#getRadius = createSizeScale(
      nodes,
      (this.#container.clientWidth * this.#container.clientHeight) / nodes.length,
    );
    this.#outlinesGivenLabels = nodes.some((node) => !getDisplayedPrediction(node).given);
    this.#highlightedIds = this.#findHighlightedIds(nodes);
    this.sigma.scheduleRefresh();
  }

  #findHighlightedIds(nodes) {
    if (state.tab === "selection" && state.selection.length) return new Set(state.selection);
    if (state.tab === "node" && state.drawing.nodes.has(state.node)) {
      return new Set([
        state.node,
        ...state.evidence,
        ...this.#layout.graph.neighbors(toNodeKey(state.node)).map(toNodeId),
      ]);
    }
    if (state.isolated)
      return new Set(nodes.filter((node) => getDisplayedPrediction(node).label === state.isolated).map(({ id }) => id));
    return null;
  }

  #getNodeStyle(id, { x, y }) {
    const node = state.drawing.nodes.get(id);
    if (!node) return { x, y, hidden: true };
    const [color, size] = [getNodeColour(node), this.#getRadius(node)];
    if (this.#highlightedIds && !this.#highlightedIds.has(id))
      return { x, y, size, color: interpolateColours([color, BACKGROUND_COLOUR], 0.66), zIndex: 0 };
    const isOpen = state.tab === "node" && id === state.node;
    const isEvidence = state.tab === "node" && state.evidence.has(id);
    const ring = !node.classified
      ? HIGHLIGHTED_EDGE_COLOUR
      : this.#outlinesGivenLabels && getDisplayedPrediction(node).given
        ? TEXT_COLOUR
        : color;
    const emphasis =
      isOpen || isEvidence ? { size: Math.max(size, isOpen ? 6.5 : 5), forceLabel: true, zIndex: 99 } : {};
    const labelStyle = {
      label: truncateLabel(id),
      forceLabel: state.drawing.nodes.size <= MAX_LABELLED_NODE_COUNT,
      highlighted: isOpen,
    };
    return { x, y, size, color, ring, type: "ringed", zIndex: size, ...labelStyle, ...emphasis };
  }

  #getEdgeStyle({ src, dst, name, directed }) {
    const type = directed ? "arrow" : "line";
    if (!this.#highlightedIds) return { type, size: directed ? 1.2 : 1, color: EDGE_COLOUR };
    if (!this.#highlightedIds.has(src) || !this.#highlightedIds.has(dst))
      return { type, size: 1, color: DIMMED_EDGE_COLOUR, zIndex: 0 };
    const other = state.tab !== "node" ? null : src === state.node ? dst : dst === state.node ? src : null;
    if (other === null)
      return { type, size: 1, color: interpolateColours([EDGE_COLOUR, HIGHLIGHTED_EDGE_COLOUR], 0.4), zIndex: 1 };
    const isEvidence = state.evidence.has(other);
    return {
      type,
      size: isEvidence ? 2.2 : 1.2,
      color: isEvidence ? EVIDENCE_EDGE_COLOUR : HIGHLIGHTED_EDGE_COLOUR,
      label: truncateLabel(name),
      forceLabel: isEvidence,
      zIndex: 2,
    };
  }
}

function drawHighlight(context, node, settings) {
  Object.assign(context, { lineWidth: 2, strokeStyle: TEXT_COLOUR, fillStyle: BACKGROUND_COLOUR });
  context.beginPath();
  context.arc(node.x, node.y, node.size + 3, 0, 2 * Math.PI);
  context.fill();
  context.stroke();
  drawLabel(context, node, settings); // overdraws any existing label at the same position
}

/** Draws the label with an outline, so that it is legible over edges. */
function drawLabel(context, { x, y, size, label }, { labelSize, labelFont }) {
  if (!label) return;
  Object.assign(context, { font: `500 ${labelSize}px ${labelFont}`, lineWidth: 3.5, lineJoin: "round" });
  Object.assign(context, { strokeStyle: BACKGROUND_COLOUR, fillStyle: TEXT_COLOUR });
  context.strokeText(label, x + size + 6, y + labelSize / 3);
  context.fillText(label, x + size + 6, y + labelSize / 3);
}

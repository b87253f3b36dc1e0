// Selects the nodes in a box that a mouse or finger drags, while the tool is on or Shift is held.

import { getById } from "./dom.js";
import { setState, state } from "./store.js";

export function initBoxSelection(view) {
  const [tool, layer, box] = ["select-tool", "box-layer", "box"].map(getById);
  let start = null;
  let isActive = false;

  const updateTool = (shiftIsHeld) => {
    tool.setAttribute("aria-pressed", isActive);
    layer.hidden = !(isActive || shiftIsHeld || start);
  };
  const getBoxBounds = ({ offsetX, offsetY }) => ({
    left: Math.min(start.x, offsetX),
    top: Math.min(start.y, offsetY),
    width: Math.abs(offsetX - start.x),
    height: Math.abs(offsetY - start.y),
  });
  const endDrag = (event) => {
    [start, isActive, box.hidden] = [null, false, true];
    updateTool(event.shiftKey);
  };

  tool.onclick = () => {
    isActive = !isActive;
    updateTool(false);
  };
  for (const name of ["keydown", "keyup", "blur"]) addEventListener(name, (event) => updateTool(event.shiftKey));
  layer.onpointerdown = (event) => {
    start = { x: event.offsetX, y: event.offsetY };
    layer.setPointerCapture(event.pointerId);
  };
  layer.onpointermove = (event) => {
    if (!start) return;
    for (const [side, pixels] of Object.entries(getBoxBounds(event))) box.style[side] = `${pixels}px`;
    box.hidden = false;
  };
  layer.onpointercancel = endDrag;
  layer.onpointerup = (event) => {
    if (!start) return;
    const { left, top, width, height } = getBoxBounds(event);
    const isInside = ({ x, y }) => x >= left && x <= left + width && y >= top && y <= top + height;
    endDrag(event);
    setState({
      selection: [...(state.drawing?.nodes.keys() ?? [])].filter((id) => isInside(view.getViewportPosition(id))),
      tab: "selection",
    });
  };
}

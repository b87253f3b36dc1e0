// Builds the page's elements. Children are appended as nodes or text, so nothing is ever parsed as HTML.

export const getById = (id) => document.getElementById(id);

/** `tag` may carry classes, as in "p.hint". `style` is an object, and "on*" attributes are event listeners. */
export function createElement(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style") Object.assign(element.style, value);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return element;
}

export function createSvgElement(name, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...flattenChildren(children));
  return element;
}

/** Replaces the children if they differ, and keeps the keyboard's focus on the button that had it. */
export function updateChildren(parent, ...children) {
  const next = flattenChildren(children).map((child) => (child instanceof Node ? child : new Text(String(child))));
  const current = parent.childNodes;
  if (next.length === current.length && next.every((child, index) => child.isEqualNode(current[index]))) return;
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  parent.replaceChildren(...next);
  if (!focused) return;
  const replacement = [...parent.querySelectorAll("button")].find((other) => other.textContent === focused.textContent);
  (focused.isConnected ? focused : replacement)?.focus({ preventScroll: true });
}

const flattenChildren = (children) => children.flat(Infinity).filter((child) => child !== false && child != null);

export const createButton = (text, onclick, attributes = {}) =>
  createElement("button", { type: "button", onclick, ...attributes }, text);
export const createHint = (...text) => createElement("p.hint", {}, text);
export const createHeading = (text) => createElement("h3", {}, text);
export const createSwatch = (colour) => createElement("span.swatch", { style: { background: colour } });

export function setOptions(select, pairs, value) {
  updateChildren(
    select,
    pairs.map(([key, text]) => createElement("option", { value: key }, text)),
  );
  select.value = value;
}

export function createPropertyList(pairs) {
  const rows = pairs.map(([name, value]) =>
    createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)),
  );
  return createElement("dl.properties", {}, rows);
}

/** Creates a row with a bar filled to `fraction`, or without a bar if it is null. */
export function createBar(name, fraction, colour, text = formatPercent(fraction)) {
  const filled = createElement("span", { style: { width: `${100 * Math.min(fraction, 1)}%`, background: colour } });
  return createElement(
    "div.bar",
    {},
    createElement("span.name", {}, name),
    createElement(fraction === null ? "span" : "span.track", {}, filled),
    createElement("span.value", {}, text),
  );
}

let toastTimer;
export function showToast(message) {
  Object.assign(getById("toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (getById("toast").hidden = true), 5000);
}

export const formatCount = (number) => Math.round(number).toLocaleString("en");
export const formatCountWithNoun = (number, noun) => `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const formatDuration = (seconds) =>
  seconds < 1 ? `${formatCount(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`;

// DOM helpers and the shared tooltip. Labels are user input, so they are only inserted as text nodes.

export const getElement = id => document.getElementById(id);
export const range = length => Array.from({ length }, (_, index) => index);
export const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
export const formatInteger = value => Math.round(value).toLocaleString("en");
export const formatCellCount = count => `${formatInteger(count)} ${count === 1 ? "cell" : "cells"}`;

const ARROW_KEY_STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const measuringContext = document.createElement("canvas").getContext("2d");

export function measureTextWidth(text, fontWeight = 400) {
  measuringContext.font = `${fontWeight} 12px system-ui, sans-serif`;
  return Math.ceil(measuringContext.measureText(text).width);
}

// Measures at most 200 of the longest texts, because an axis may have 100,000 labels.
export function estimateMaxTextWidth(texts) {
  const maxLength = texts.reduce((length, text) => Math.max(length, text.length), 0);
  const longestTexts = texts.filter(text => text.length >= maxLength - 2).slice(-200);
  return Math.max(...longestTexts.map(text => measureTextWidth(text)));
}

let tooltipOwner;

// Shows `rows`, which are [name, value] pairs, next to the viewport coordinates (x, y).
export function showTooltip(owner, rows, x, y) {
  const tooltip = getElement("tip");
  const root = document.documentElement;
  const entries = rows.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  const list = createElement("dl", {}, ...entries);
  // Replacing identical content would make a screen reader announce it again.
  if (!list.isEqualNode(tooltip.firstChild)) tooltip.replaceChildren(list);
  tooltip.hidden = false;
  tooltipOwner = owner;
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const isAbove = y + 16 + height > root.clientHeight && y - 16 - height > 0;
  tooltip.style.left = `${scrollX + clamp(x + 14, 4, root.clientWidth - width - 4)}px`;
  tooltip.style.top = `${scrollY + (isAbove ? y - 16 - height : y + 16)}px`;
}

export const hasTooltip = owner => owner === tooltipOwner;

export function hideTooltip(owner = tooltipOwner) {
  if (!hasTooltip(owner)) return;
  getElement("tip").hidden = true;
  tooltipOwner = undefined;
}

// Forwards the mouse, touch and keyboard events of `element` to three methods of `view`:
// selectAtPointer(clientX, clientY), moveSelection(stepX, stepY) and clearSelection().
export function bindSelectionEvents(element, view) {
  element.onpointermove = element.onclick = event => view.selectAtPointer(event.clientX, event.clientY);
  element.onpointerleave = event => {
    if (event.pointerType === "mouse") view.clearSelection(); // touch fires pointerleave after every tap
  };
  element.onblur = () => view.clearSelection();
  element.onkeydown = event => {
    if (event.key === "Escape") view.clearSelection();
    if (!(event.key in ARROW_KEY_STEPS)) return;
    event.preventDefault();
    view.moveSelection(...ARROW_KEY_STEPS[event.key]);
  };
}

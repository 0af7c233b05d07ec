// Element construction. Every string becomes a text node, so users' text is never parsed as markup.

const FOCUSABLE_SELECTOR = "button, [tabindex]";
const MIN_COLOR_PERCENT = 6;
const MAX_COLOR_PERCENT = 60;
const WAIT_NOTICE_DELAY_MS = 2000;
const WAIT_NOTICE = "Waiting for the kernel. It may be busy or disconnected.";

/** Create an element. An attribute named `on…` adds a listener, and one that is false or undefined is omitted. */
export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else if (value !== false && value !== undefined) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.append(...flattenChildren(children));
  return element;
}

function flattenChildren(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

/** Replace the content of `parent`. If it held the focus, the focus stays inside the browser, to receive its keys. */
export function setChildren(parent, ...children) {
  const focusIndex = [...parent.querySelectorAll(FOCUSABLE_SELECTOR)].indexOf(parent.getRootNode().activeElement);
  parent.replaceChildren(...flattenChildren(children));
  if (focusIndex >= 0) {
    const successor = parent.querySelectorAll(FOCUSABLE_SELECTOR)[focusIndex] ?? parent.closest(".hexp");
    successor.focus({ preventScroll: true });
  }
}

export function createButton(content, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, content);
}

/** Fill `select` from `[value, text]` pairs. It selects `value` if that is an option, and else the first option. */
export function setOptions(select, options, value) {
  setChildren(
    select,
    options.map(([optionValue, text]) => createElement("option", { value: optionValue }, text)),
  );
  select.value = value;
  select.selectedIndex = Math.max(0, select.selectedIndex);
}

export function createLabel(text, control) {
  control.setAttribute("aria-label", text);
  return createElement("label", {}, createMutedText(text), control);
}

export function createMutedText(...children) {
  return createElement("span", { class: "hexp-muted" }, children);
}

export function createToolbar(...children) {
  return createElement("div", { class: "hexp-toolbar" }, children);
}

export function createNotice(text) {
  return createElement("p", { class: "hexp-notice", role: "alert" }, text);
}

/** Colour `element` by a signed `intensity` in [-1, 1]. The style of its underline also shows the sign. */
export function applyIntensity(element, intensity = 0) {
  const percent = MIN_COLOR_PERCENT + (MAX_COLOR_PERCENT - MIN_COLOR_PERCENT) * Math.min(1, Math.abs(intensity));
  element.classList.add(intensity < 0 ? "hexp-negative" : "hexp-positive");
  element.style.setProperty("--color-percent", `${Math.round(percent)}%`);
  return element;
}

export function createLegend({ positive, negative }) {
  const createKey = (text, intensity) => applyIntensity(createElement("bdi", {}, text), intensity);
  return createElement("div", { class: "hexp-legend" }, createKey(positive, 0.6), " ", createKey(negative, -0.6));
}

/** Await `pendingReply`. If it is slow or fails, say so in `output`. Resolves to the reply, or to null on failure. */
export async function awaitReply(pendingReply, output, isCurrent = () => true) {
  const showNotice = (text) => isCurrent() && setChildren(output, createNotice(text));
  const timer = setTimeout(() => showNotice(WAIT_NOTICE), WAIT_NOTICE_DELAY_MS);
  const reply = await pendingReply;
  clearTimeout(timer);
  if (reply.error) {
    showNotice(reply.error);
    return null;
  }
  return reply;
}

export function formatInteger(value) {
  return value.toLocaleString("en");
}

/** Format a probability as a percentage that never rounds to 0 or 100, and a raw score as it is. */
export function formatOutput(value, isRegression) {
  if (isRegression) return value.toPrecision(3);
  if (value > 0.9995) return ">99.9%";
  if (value < 0.0005) return "<0.1%";
  const decimals = value > 0.99 || value < 0.01 ? 1 : 0;
  return `${(100 * value).toFixed(decimals)}%`;
}

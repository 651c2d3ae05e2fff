// Building blocks. Names from the program only ever become text nodes or canvas text.

const data = JSON.parse(document.getElementById("data").textContent);

function furnish(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}
const html = (tag, attributes, ...children) => furnish(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const largest = (numbers) => numbers.reduce((most, number) => Math.max(most, number), 0);
const count = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${count(number)} ${noun}${Math.abs(number) === 1 ? "" : "s"}`;
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const hex = (address) => `0x${address.toString(16)}`;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Rounds as the text report does. */
const tenths = new Intl.NumberFormat("en-US", { maximumFractionDigits: 1, roundingMode: "halfEven", useGrouping: false }).format;

function bytes(size) {
  const power = Math.min(6, Math.floor(Math.log2(Math.abs(size) || 1) / 10));
  return `${tenths(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power]}`;
}
const sign = (number) => (data.difference && number > 0 ? "+" : "");
const change = (size) => sign(size) + bytes(size);

/** @param {number} microseconds */
function duration(microseconds) {
  /** @type {[length: number, least: number, unit: string][]} */
  const units = [[3.6e9, 2, "h"], [6e7, 3, "min"], [1e6, 1, "s"], [1e3, 0, "ms"]];
  const [length, , unit] = units.find(([length, least]) => microseconds >= length * least);
  return `${+(microseconds / length).toPrecision(3)} ${unit}`;
}

/** Shows the lines that `describe(x, y)` gives beside the pointer. */
function withTip(node, describe) {
  const tip = document.getElementById("tip");
  // A finger leaves as soon as it has tapped, so its tip stays until the page scrolls.
  node.onpointerleave = (event) => event.pointerType === "touch" || (tip.hidden = true);
  node.onpointerdown = node.onpointermove = (event) => {
    const box = node.getBoundingClientRect();
    const lines = describe(event.clientX - box.left, event.clientY - box.top);
    tip.hidden = !lines;
    if (!lines) return;
    tip.replaceChildren(...lines.filter(Boolean).map((line) => html("div", {}, line)));
    tip.style.left = tip.style.top = "0";
    const below = event.clientY + 18;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : below - tip.offsetHeight - 30}px`;
  };
  return node;
}

for (const event of ["scroll", "pointerdown", "keydown"]) {
  addEventListener(event, () => (document.getElementById("tip").hidden = true), { capture: true });
}

/** @typedef {HTMLElement & { drawnWidth?: number, redraw(): void }} Fitted */

/**
 * A box that `draw` fills, when `fitAll` finds its width changed or `redraw` is called.
 * @param {(width: number) => Node | Node[]} draw
 * @returns {Fitted}
 */
function fitted(draw, attributes = {}) {
  const box = html("div", { ...attributes, "data-fitted": "" });
  box.redraw = () => box.drawnWidth && box.replaceChildren(...[draw(box.drawnWidth)].flat());
  return box;
}

function fitAll() {
  /** @type {NodeListOf<Fitted>} */
  const boxes = document.querySelectorAll("[data-fitted]");
  for (const box of boxes) {
    if (box.clientWidth === box.drawnWidth) continue;
    box.drawnWidth = box.clientWidth;
    box.redraw();
  }
}

function canvas(width, height, label) {
  const node = html("canvas", { style: `width:${width}px;height:${height}px`, role: "img", "aria-label": label });
  [node.width, node.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = node.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return [node, pen];
}

function tabs(titles, choose, first = 0) {
  const buttons = titles.map((title, index) => html("button", { onclick: () => press(index) }, title));
  function press(chosen) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    choose(chosen);
  }
  press(first);
  return html("div", { class: "tabs" }, buttons);
}

const swatch = (name) => html("i", { class: "swatch", style: `background:var(--${name})` });
const legend = (entries) =>
  html("div", { class: "legend" }, entries.map(([name, text]) => html("span", {}, swatch(name), text)));
const note = (text) => html("p", { class: "faint" }, text);
const section = (title, controls, ...body) =>
  html("section", {}, html("div", { class: "bar" }, html("h2", {}, title), controls), ...body);

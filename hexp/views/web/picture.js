// Saving an element as a PNG: a copy of it and the style sheet go into an SVG, which is drawn on a canvas.
import { createElement } from "./dom.js";

const PICTURE_MARGIN = 12;
const PIXEL_RATIO = 2;
// The smallest limits among browsers. A larger canvas stays blank.
const MAX_CANVAS_AREA = 4096 * 4096;
const MAX_CANVAS_SIDE = 16384;
const URL_LIFETIME_MS = 60_000;

function serializeAsSvg(element, styleSheet, { width, height }) {
  const { color, backgroundColor } = getComputedStyle(element.closest(".hexp"));
  const theme = `color:${color};--background:${backgroundColor}`;
  const box = `box-sizing:content-box;width:${element.offsetWidth}px;height:${element.offsetHeight}px;padding:${PICTURE_MARGIN}px`;
  const style = createElement("style", {}, styleSheet);
  const root = createElement("div", { class: "hexp", style: `${theme};${box}` }, style, element.cloneNode(true));
  const markup = new XMLSerializer().serializeToString(root).replace(/[^\t\n\r\x20-\ufffd]/g, "\ufffd");
  const size = `width="${width}" height="${height}"`;
  return `<svg xmlns="http://www.w3.org/2000/svg" ${size}><foreignObject ${size}>${markup}</foreignObject></svg>`;
}

async function renderPng(element, styleSheet) {
  const width = element.offsetWidth + 2 * PICTURE_MARGIN;
  const height = element.offsetHeight + 2 * PICTURE_MARGIN;
  const svg = serializeAsSvg(element, styleSheet, { width, height });
  // With a blob URL in place of a data URL, Chromium and WebKit forbid reading the canvas.
  const image = createElement("img", {
    src: `data:image/svg+xml;charset=utf-8,${encodeURIComponent(svg.toWellFormed())}`,
  });
  await image.decode();
  const scale = Math.min(PIXEL_RATIO, Math.sqrt(MAX_CANVAS_AREA / (width * height)), MAX_CANVAS_SIDE / height);
  const canvas = createElement("canvas", { width: Math.floor(scale * width), height: Math.floor(scale * height) });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/png"));
}

export async function savePicture(element, styleSheet, filename) {
  const url = URL.createObjectURL(await renderPng(element, styleSheet));
  createElement("a", { href: url, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(url), URL_LIFETIME_MS);
}

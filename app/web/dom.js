/** Make an element. Children that are strings stay text. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const figure = (caption, content) =>
  element("figure", {}, element("figcaption", {}, caption), content);

export const code = (text) => element("pre", { tabindex: 0 }, text);

const COLOURS = [[13, 8, 66], [94, 23, 140], [190, 56, 112], [245, 130, 58], [250, 240, 120]];

export function finiteRange(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

/** Draw valueAt(row, column). What is not finite stays transparent. */
export function heatMap(label, rows, columns, valueAt, [low, high]) {
  // Browsers draw nothing on a canvas that is too large.
  const [height, width] = [rows, columns].map((size) => Math.max(1, Math.min(size, 4096)));
  const canvas = element("canvas", { width, height, role: "img", "aria-label": label });
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const row = Math.floor((Math.floor(pixel / width) * rows) / height);
    const value = valueAt(row, Math.floor(((pixel % width) * columns) / width));
    if (!Number.isFinite(value)) continue;
    const place = Math.min(Math.max((value - low) / (high - low || 1), 0), 0.999) * 4;
    const [from, to] = COLOURS.slice(Math.floor(place));
    image.data.set([...from.map((part, i) => part + (to[i] - part) * (place % 1)), 255], 4 * pixel);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

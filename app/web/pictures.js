// Tensors as heat maps, a plane at a time, with a scale and a value to read.
import { element, figure } from "./dom.js";
import { sizeOf } from "./tensors.js";

const COLOURS = [[13, 8, 66], [94, 23, 140], [190, 56, 112], [245, 130, 58], [250, 240, 120]];
/** Browsers draw nothing on a canvas that is too large. */
const LONGEST_SIDE = 2048;
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export function finiteRange(...tensors) {
  let [low, high] = [Infinity, -Infinity];
  for (const { shape, number } of tensors) {
    for (let offset = sizeOf(shape); offset--; ) {
      const value = number(offset);
      if (!Number.isFinite(value)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return [low, high];
}

/** What is not finite stays transparent. */
function paint(rows, columns, valueAt, [low, high]) {
  const [height, width] = [rows, columns].map((size) => Math.min(size, LONGEST_SIDE));
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const row = Math.floor((Math.floor(pixel / width) * rows) / height);
    const value = valueAt(row, Math.floor(((pixel % width) * columns) / width));
    if (!Number.isFinite(value)) continue;
    const place = Math.min(Math.max((value - low) / (high - low || 1), 0), 0.999) * (COLOURS.length - 1);
    const [from, to] = [COLOURS[Math.floor(place)], COLOURS[Math.floor(place) + 1]];
    for (let part = 0; part < 3; part++) image.data[4 * pixel + part] = from[part] + (to[part] - from[part]) * (place % 1);
    image.data[4 * pixel + 3] = 255;
  }
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

export function scale([low, high]) {
  if (low > high) return element("p", { class: "scale" }, "No value is finite.");
  const short = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
  return element("p", { class: "scale" }, short(low), paint(1, 128, (_, column) => column, [0, 127]), short(high));
}

/** The plane of `axes` through `index`. A vector has no axis for its rows. */
export function plane(label, tensor, index, axes, range, upwards = false) {
  const [rows, columns] = axes.map((axis) => tensor.shape[axis] ?? 1);
  const [rowStride, columnStride] = axes.map((axis) => tensor.strides[axis] ?? 0);
  const origin = index.reduce((sum, at, axis) => sum + (axes.includes(axis) ? 0 : at * tensor.strides[axis]), 0);
  const stored = (row) => (upwards ? rows - 1 - row : row);
  const offset = (row, column) => origin + stored(row) * rowStride + column * columnStride;
  const place = (...within) => `[${index.map((at, axis) => within[axes.indexOf(axis)] ?? at).join(", ")}]`;

  const caption = `${label}${place(":", ":")}`;
  const canvas = paint(rows, columns, (row, column) => tensor.number(offset(row, column)), range);
  Object.assign(canvas, { className: "plane", tabIndex: 0, role: "img", ariaLabel: caption });
  canvas.style.setProperty("--ratio", Math.min(Math.max(columns / rows, 0.5), 5));
  const reading = element("output");
  let cursor;
  function read(...wanted) {
    cursor = [rows, columns].map((length, i) => Math.min(Math.max(Math.floor(wanted[i]), 0), length - 1));
    reading.textContent = `${place(stored(cursor[0]), cursor[1])} = ${tensor.text(offset(...cursor))}`;
  }
  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) =>
    read((offsetY / canvas.clientHeight) * rows, (offsetX / canvas.clientWidth) * columns);
  canvas.onkeydown = (event) => {
    if (!ARROWS[event.key]) return;
    event.preventDefault();
    read(...cursor.map((at, i) => at + ARROWS[event.key][i]));
  };
  read(rows / 2, columns / 2);
  return figure(caption, canvas, reading);
}

export function slider(label, length, value, onMove) {
  const control = element("input", { type: "range", min: 0, max: length - 1, value });
  control.oninput = () => onMove(control.valueAsNumber);
  return element("label", { class: "slider" }, element("span", {}, label), control);
}

/** A slider for each axis outside the plane. They move `index`, and call `draw`. */
export function sliders(shape, index, axes, draw) {
  return shape.flatMap((length, axis) => {
    const move = (at) => {
      index[axis] = at;
      draw();
    };
    return length > 1 && !axes.includes(axis) ? [slider(`Axis ${axis}`, length, index[axis], move)] : [];
  });
}

export const lastAxes = (shape) => [shape.length - 2, shape.length - 1];

export function planes(label, tensor, upwards = false) {
  const [index, axes, range] = [tensor.shape.map(() => 0), lastAxes(tensor.shape), finiteRange(tensor)];
  const shown = element("div");
  const draw = () => shown.replaceChildren(plane(label, tensor, index, axes, range, upwards));
  draw();
  return element("div", {}, shown, scale(range), ...sliders(tensor.shape, index, axes, draw));
}

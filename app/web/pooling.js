// Pooling, with each plane of the output beside the planes of the input that its window covers.
import { NPY } from "./api.js";
import { element, figure } from "./dom.js";
import { finiteRange, lastAxes, plane, scale, slider, sliders } from "./pictures.js";
import { isDrawable, showAnswer, tensorTitle, tensorView } from "./results.js";
import { readNpy, shapeText } from "./tensors.js";

const sample = { name: "tensorserve-volume.npy", source: "static/volume.npy" };

const nth = (numbers, position) => [numbers].flat().at(position % [numbers].flat().length);
const sliding = (kernel, stride, before) => (at) => [at * stride - before, at * stride - before + kernel];

/** Like the next, this maps each pooled axis to a function from an output index to its window's start and stop. */
function poolWindows({ kernel_size, stride = kernel_size, padding = 0, output_size, axes }, from, to) {
  const pooled = axes === undefined ? (kernel_size ?? output_size).map((_, i, sizes) => i - sizes.length) : [axes].flat();
  const entries = pooled.map((given, i) => {
    const axis = (given + from.length) % from.length;
    const adaptive = (at) => [Math.floor((at * from[axis]) / to[axis]), Math.ceil(((at + 1) * from[axis]) / to[axis])];
    return [axis, output_size ? adaptive : sliding(nth(kernel_size, i), nth(stride, i), nth(padding, i))];
  });
  return new Map(entries);
}

function volumeWindows({ kernel_size = 1, stride = 1, padding = 0, pad_mode, extra_depth_pad }, from, to) {
  const entries = [0, 1, 2].map((i) => {
    const [axis, kernel, step] = [from.length - 3 + i, nth(kernel_size, i), nth(stride, i)];
    const lacking = Math.max((to[axis] - 1) * step + kernel - from[axis], 0);
    const front = Number(i === 0 && extra_depth_pad === "front");
    return [axis, sliding(kernel, step, pad_mode === "same" ? (lacking + front) >> 1 : nth(padding, i))];
  });
  return new Map(entries);
}

function comparison(input, output, windows) {
  const pooled = [...windows.keys()].sort((a, b) => a - b);
  const axes = pooled.length > 1 ? pooled.slice(-2) : lastAxes(input.shape);
  // At most three axes are pooled, so at most one of them lies outside the plane.
  const depth = pooled.find((axis) => !axes.includes(axis));
  const index = output.shape.map((length, axis) => (axis === depth ? length >> 1 : 0));
  const range = finiteRange(input, output);
  const [left, right, covered] = [element("div"), element("div"), element("div", { class: "window" })];

  function draw() {
    const drawInput = (at) => left.replaceChildren(plane("x", input, index.map((i, axis) => (axis === depth ? at : i)), axes, range));
    right.replaceChildren(plane("output", output, index, axes, range));
    if (depth === undefined) return drawInput();
    const [start, stop] = windows.get(depth)(index[depth]);
    const [first, last] = [Math.max(start, 0), Math.min(stop, input.shape[depth]) - 1];
    const words = `On axis ${depth}, output slice ${index[depth]} comes from`;
    if (first > last) {
      left.replaceChildren();
      return covered.replaceChildren(`${words} padding alone.`);
    }
    const middle = (first + last) >> 1;
    const within = slider("In the window", last - first + 1, middle - first, (at) => drawInput(first + at));
    covered.replaceChildren(...(first < last ? [within, `${words} input slices ${first} to ${last}.`] : [`${words} input slice ${first}.`]));
    drawInput(middle);
  }

  draw();
  const caption = `${tensorTitle("output", output)}, from ${input.dtype} ${shapeText(input.shape)}`;
  const pair = element("div", { class: "pair" }, left, right);
  return figure(caption, pair, scale(range), ...sliders(output.shape, index, axes, draw), covered);
}

const performWith = (windowsOf) => async (run, call) => {
  if (call.file?.type !== NPY) return showAnswer(run, call);
  const sent = await call.file.blob.arrayBuffer();
  return showAnswer(run, call, (name, output) => {
    const input = readNpy(sent);
    if (!isDrawable(input) || !isDrawable(output)) return tensorView(name, output);
    const parameters = Object.fromEntries(Object.entries(call.parameters).map(([key, json]) => [key, JSON.parse(json)]));
    return comparison(input, output, windowsOf(parameters, input.shape, output.shape));
  });
};

export const pool = { sample, example: { kernel_size: [3, 3, 3], stride: 2 }, perform: performWith(poolWindows) };
export const avgPool3d = { sample, example: { kernel_size: 3, stride: 2 }, perform: performWith(volumeWindows) };

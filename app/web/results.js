// Making any task's call, and showing whatever it gives.
import { JSON_TYPE, NPY, NPZ, WAV } from "./api.js";
import { copyable, element, figure } from "./dom.js";
import { planes } from "./pictures.js";
import { parseExactly, readJson, readNpy, readNpz, shapeText, sizeOf, tensorText } from "./tensors.js";

const MOST_PRINTED = 2048;

export const isDrawable = ({ dtype, shape }) => !/string|complex/.test(dtype) && shape.length > 0 && sizeOf(shape) > 0;
export const tensorTitle = (name, { dtype, shape }) => `${name}: ${dtype}, shape ${shapeText(shape)}`;

export const player = (label, url) => figure(label, element("audio", { controls: "", src: url, "aria-label": label }));

export function tensorView(name, tensor) {
  const printed = copyable(tensorTitle(name, tensor), tensorText(tensor, MOST_PRINTED));
  if (sizeOf(tensor.shape) > MOST_PRINTED && isDrawable(tensor)) printed.append(planes(name, tensor));
  return printed;
}

/** Makes the call and shows its answer. Gives the tensors by name, of which audio has none. */
export async function showAnswer(run, call, view = tensorView) {
  const blob = await run.call(call);
  if (call.accept === WAV) {
    run.show(player("Result", run.urlOf(blob)));
    return new Map();
  }
  const readers = {
    [JSON_TYPE]: async () => readJson(parseExactly(await blob.text())),
    [NPY]: async () => new Map([[run.task.outputs[0].name, readNpy(await blob.arrayBuffer())]]),
    [NPZ]: async () => readNpz(await blob.arrayBuffer()),
  };
  const tensors = await readers[call.accept]();
  for (const [name, tensor] of tensors) run.show(view(name, tensor));
  return tensors;
}

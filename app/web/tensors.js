// Tensors read from JSON, .npy and .npz: { dtype, shape, strides, number(offset), text(offset) }.
import { Problem } from "./api.js";

const KINDS = { b: "Uint", u: "Uint", i: "Int", f: "Float", c: "Float" };
const ZIP_MEMBER = 0x04034b50;

export const sizeOf = (shape) => shape.reduce((size, length) => size * length, 1);
export const shapeText = (shape) => `(${shape.map((length) => (length < 0 ? "any" : length)).join(", ")})`;
const rowMajor = (shape) => shape.map((_, axis) => sizeOf(shape.slice(axis + 1)));
const decode = (buffer, start, length) => new TextDecoder().decode(new Uint8Array(buffer, start, length));

/** The fewest digits that read back as the same float. */
function floatText(value, bytes) {
  if (Object.is(value, -0)) return "-0.0";
  const round = { 2: Math.f16round, 4: Math.fround }[bytes];
  let digits = 1;
  while (round && Number.isFinite(value) && round(value.toPrecision(digits)) !== value) digits++;
  return String(round ? Number(value.toPrecision(digits)) : value).replace(/^-?\d+$/, "$&.0");
}

/** Only for what the server has written or accepted, so the header can be trusted. */
export function readNpy(buffer, start = 0) {
  const view = new DataView(buffer, start);
  const [textStart, length] = view.getUint8(6) === 1 ? [10, view.getUint16(8, true)] : [12, view.getUint32(8, true)];
  const header = decode(buffer, start + textStart, length);
  const [, order, kind, digits] = header.match(/([<>|=])([buifc])(\d+)/);
  const shape = (header.match(/\((.*)\)/)[1].match(/\d+/g) ?? []).map(Number);
  const itemBytes = Number(digits);
  const bytes = kind === "c" ? itemBytes / 2 : itemBytes;
  const get = view[`get${bytes === 8 && "iu".includes(kind) ? "Big" : ""}${KINDS[kind]}${8 * bytes}`];
  if (!get) throw new Problem("This browser cannot read float16. Use a newer one, or ask for the result as JSON.");
  const read = (offset, part = 0) => get.call(view, textStart + length + offset * itemBytes + part * bytes, order !== ">");
  const texts = {
    b: (offset) => String(read(offset) !== 0),
    f: (offset) => floatText(read(offset), bytes),
    c: (offset) => `[${floatText(read(offset), bytes)}, ${floatText(read(offset, 1), bytes)}]`,
  };
  return {
    dtype: kind === "b" ? "bool" : `${kind === "c" ? "complex" : KINDS[kind].toLowerCase()}${8 * itemBytes}`,
    shape,
    strides: header.includes("True") ? rowMajor(shape.toReversed()).reverse() : rowMajor(shape),
    number: (offset) => Number(read(offset)),
    text: texts[kind] ?? ((offset) => String(read(offset))),
    end: start + textStart + length + sizeOf(shape) * itemBytes,
  };
}

/** Only for the server's, whose members are not compressed and follow one another. */
export function readNpz(buffer) {
  const [view, tensors] = [new DataView(buffer), new Map()];
  for (let start = 0; view.getUint32(start, true) === ZIP_MEMBER; ) {
    const [nameBytes, extraBytes] = [26, 28].map((field) => view.getUint16(start + field, true));
    const tensor = readNpy(buffer, start + 30 + nameBytes + extraBytes);
    tensors.set(decode(buffer, start + 30, nameBytes).replace(/\.npy$/, ""), tensor);
    start = tensor.end;
  }
  return tensors;
}

function fromJson({ dtype, shape, data }) {
  const values = [data].flat(Infinity);
  let text = (offset) => String(values[offset]);
  if (dtype === "string") text = (offset) => JSON.stringify(values[offset]);
  if (dtype.startsWith("complex")) text = (offset) => `[${values[2 * offset]}, ${values[2 * offset + 1]}]`;
  const lengths = shape.map(Number);
  return { dtype, shape: lengths, strides: rowMajor(lengths), number: (offset) => Number(values[offset]), text };
}

/** Numbers stay as the server wrote them, so that 64-bit integers show exactly. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, context) => (typeof value === "number" ? (context?.source ?? value) : value));

/** A /v1 answer's tensors. Its scalars become tensors too, as they are in an .npz. */
export function readJson(answer) {
  const members = Object.entries(answer).filter(([, value]) => value !== null);
  const scalar = (data) => ({ dtype: /^\d+$/.test(data) ? "int64" : "string", shape: [], data });
  return new Map(members.map(([name, value]) => [name, fromJson(value.dtype ? value : scalar(value))]));
}

/** Nested lists, which a field takes back. Past `most` values, the middle of each axis is left out. */
export function tensorText({ shape, strides, text }, most) {
  const kept = sizeOf(shape.map((length) => length || 1)) <= most ? Infinity : Math.max(1, 9 - 2 * shape.length);
  function nested(axis, offset) {
    if (axis === shape.length) return text(offset);
    const items = [];
    for (let index = 0; index < shape[axis]; index++) {
      const skips = index === kept && shape[axis] > 2 * kept;
      items.push(skips ? "…" : nested(axis + 1, offset + index * strides[axis]));
      if (skips) index = shape[axis] - kept - 1;
    }
    return `[${items.join(axis === shape.length - 1 ? ", " : `,\n${" ".repeat(axis + 1)}`)}]`;
  }
  return nested(0, 0);
}

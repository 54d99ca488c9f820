// Just enough of NumPy's .npy format: the server turns any upload into its plain form.
export const NPY = "application/x-npy";

export function writeNpy(shape, floats) {
  const header = `{'descr': '<f4', 'fortran_order': False, 'shape': (${shape},)}`.padEnd(117) + "\n";
  return new Blob([Uint8Array.of(0x93), "NUMPY", Uint8Array.of(1, 0, header.length, 0), header, floats]);
}

export async function readNpy(blob) {
  const buffer = await blob.arrayBuffer();
  const start = 10 + new DataView(buffer).getUint16(8, true);
  const header = new TextDecoder().decode(buffer.slice(10, start));
  const Floats = { 2: globalThis.Float16Array, 4: Float32Array, 8: Float64Array }[header.match(/<f(\d)/)[1]];
  if (!Floats) throw new Error("this browser cannot show float16");
  const shape = header.match(/\((.*)\)/)[1].match(/\d+/g).map(Number);
  return { shape, data: new Floats(buffer, start) };
}

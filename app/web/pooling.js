import { send, withQuery } from "./api.js";
import { element, figure, finiteRange, heatMap } from "./dom.js";
import { NPY, readNpy, writeNpy } from "./npy.js";
import { Panel } from "./panel.js";

/** Noisy shells around the centre, which pooling visibly smooths. */
function sampleVolume(depth = 24, side = 64) {
  const data = Float32Array.from({ length: depth * side * side }, (_, i) => {
    const [d, h, w] = [Math.floor(i / side ** 2), Math.floor(i / side) % side, i % side];
    const radius = Math.hypot(2 * d - depth, h - side / 2, w - side / 2);
    return Math.cos(radius / 2.5) * Math.exp(-radius / 30) + 0.7 * ((Math.sin(i * 12.9898) * 43758.5453) % 1);
  });
  return writeNpy([1, depth, side, side], data);
}

/** The slice of the first volume at a share of its depth. */
function slice(label, { shape, data }, share, range) {
  const [depth, height, width] = shape.slice(-3);
  const index = Math.min(depth - 1, Math.floor(share * depth));
  const caption = `${label} ${shape.join("×")}, slice ${index}`;
  return figure(caption, heatMap(caption, height, width, (h, w) => data[(index * height + h) * width + w], range));
}

export function poolingPanel(operation) {
  const sample = sampleVolume();
  const panel = new Panel("avg_pool3d", operation, async () => {
    const body = upload.files[0] ?? sample;
    const path = withQuery("v1/avg_pool3d", panel.values());
    const pooled = await panel.call({ path, body, file: body.name ?? "volume.npy", type: NPY, accept: NPY, saveAs: "pooled.npy" });
    const plain = await send("v1/avg_pool3d", { body, headers: { "Content-Type": NPY, Accept: NPY } });
    const [input, output] = await Promise.all([readNpy(await plain.blob()), readNpy(pooled.blob)]);
    const range = finiteRange(input.data);
    const pair = element("div", { class: "pair" });
    const depth = element("input", { type: "range", min: 0, max: input.shape.at(-3) - 1, value: input.shape.at(-3) >> 1 });
    depth.oninput = () => {
      const share = (depth.valueAsNumber + 0.5) / input.shape.at(-3);
      pair.replaceChildren(slice("Input", input, share, range), slice("Output", output, share, range));
    };
    depth.oninput();
    return [pair, element("label", {}, "Depth", depth)];
  });
  const link = element("a", { href: URL.createObjectURL(sample), download: "volume.npy" }, "volume.npy");
  const help = element("span", {}, "A .npy of (N, C, D, H, W) or (C, D, H, W). Without one, the sample ", link, ".");
  const upload = panel.addField("x", element("input", { type: "file", accept: ".npy" }), help);
  panel.addParameters({ kernel_size: 3, stride: 2 });
  return panel;
}

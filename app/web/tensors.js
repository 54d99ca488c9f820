// The panels whose tensors are typed as JSON.
import { send, withQuery } from "./api.js";
import { code, element, figure } from "./dom.js";
import { Panel } from "./panel.js";

async function runJson(panel, tensor) {
  const json = `{"${tensor}": ${panel.tensorText(tensor)}}`;
  const { blob } = await panel.call({ path: withQuery(`v1/${panel.name}`, panel.values()), json });
  // Numbers are kept as the server wrote them, so that 64-bit integers show exactly.
  const reply = JSON.parse(await blob.text(), (_, value, context) =>
    typeof value === "number" ? (context?.source ?? value) : value,
  );
  return Object.entries(reply).map(([name, { dtype, shape, data }]) => {
    const text = JSON.stringify(data).replaceAll('"', "").replaceAll(",", ", ").replaceAll("], ", "],\n ");
    return figure(`${name}: ${dtype}, shape (${shape.join(", ")})`, code(text));
  });
}

function shapeOf(tensor) {
  if (Array.isArray(tensor)) return [tensor.length, ...(tensor.length ? shapeOf(tensor[0]) : [])];
  return tensor.shape ?? (tensor.data === undefined ? [] : shapeOf(tensor.data));
}

function planTable({ steps, flops, naive_flops }, operands) {
  if (!steps.length) return element("p", {}, "This needs no arithmetic.");
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const source = (slot) => (slot < operands ? `operand ${slot}` : `step ${slot - operands + 1}`);
  const rows = steps.map((step, i) =>
    row("td", [i + 1, step.operands.map(source).join(", "), step.equation, step.flops.toLocaleString()]),
  );
  const caption = `Order: ${flops.toLocaleString()} operations, against ${naive_flops.toLocaleString()} in one loop`;
  return figure(caption, element("table", {}, row("th", ["Step", "From", "Contraction", "Operations"]), ...rows));
}

export function einsumPanel(operation) {
  const panel = new Panel("einsum", operation, async () => {
    const result = await runJson(panel, "operands");
    const shapes = JSON.parse(panel.tensorText("operands")).map(shapeOf);
    const plan = await send("v1/einsum/plan", { body: JSON.stringify({ ...panel.values(), shapes }) });
    return [...result, planTable(await plan.json(), shapes.length)];
  });
  panel.addTensor("operands", [[[1, 2], [3, 4], [5, 6]], [[1, 0, 2, 1], [0, 1, 1, 3]], [1, 2, 3, 4]]);
  panel.addParameters({ equation: "ij,jk,k->i" });
  return panel;
}

export function shufflePanel(operation) {
  const panel = new Panel("shuffle_dim", operation, () => runJson(panel, "x"));
  panel.addTensor("x");
  panel.addParameters();
  return panel;
}

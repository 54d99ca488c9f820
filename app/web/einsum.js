// einsum, with the order in which it contracts.
import { element, figure, table } from "./dom.js";
import { showAnswer } from "./results.js";

function shapeOf(tensor) {
  if (Array.isArray(tensor)) return [tensor.length, ...(tensor.length ? shapeOf(tensor[0]) : [])];
  if (tensor.data === undefined) return [];
  return tensor.shape ?? shapeOf(tensor.data).slice(0, tensor.dtype?.startsWith("complex") ? -1 : undefined);
}

function planTable({ steps, flops, naive_flops }, operands) {
  if (!steps.length) return element("p", {}, "This needs no arithmetic.");
  const source = (slot) => (slot < operands ? `operand ${slot}` : `step ${slot - operands + 1}`);
  const rows = steps.map((step, i) => [i + 1, step.operands.map(source).join(", "), step.equation, step.flops.toLocaleString()]);
  const caption = `Order: ${flops.toLocaleString()} operations, against ${naive_flops.toLocaleString()} in one loop`;
  return figure(caption, table(["Step", "From", "Contraction", "Operations"], rows));
}

async function perform(run, call) {
  const equation = JSON.parse(call.parameters.equation ?? '""');
  const typed = JSON.parse(call.tensors?.operands ?? "[]");
  // One list where the equation has several terms is the list of operands, as a request has it.
  const listed = typed.length === 1 && Array.isArray(typed[0]) && equation.includes(",");
  await showAnswer(run, listed ? { ...call, tensors: { operands: call.tensors.operands.slice(1, -1) } } : call);
  const shapes = (listed ? typed[0] : typed).map(shapeOf);
  if (shapes.length) run.show(planTable(await run.ask("v1/einsum/plan", { equation, shapes }), shapes.length));
}

const operands = [[[1, 2], [3, 4], [5, 6]], [[1, 0, 2, 1], [0, 1, 1, 3]], [1, 2, 3, 4]];
export const einsum = { example: { operands, equation: "ij,jk,k->i" }, perform };

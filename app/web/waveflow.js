// Synthesis, which on this page also takes a recording and makes its mel first.
import { NPY, Problem } from "./api.js";
import { planes } from "./pictures.js";
import { player, showAnswer } from "./results.js";
import { readNpy } from "./tensors.js";

async function perform(run, call) {
  const { file } = call;
  if (!file?.type.startsWith("audio/")) return showAnswer(run, call);
  if (call.parameters.mel_scale) {
    throw new Problem("mel_scale describes a mel that you give. With a recording, leave it at ln.", "mel_scale");
  }
  const name = run.nameFor({ file, accept: NPY }, "mel");
  const blob = await run.call({ path: call.path.replace(/\w+$/, "mel"), parameters: {}, file, accept: NPY, saveAs: name });
  run.show(planes("mel", readNpy(await blob.arrayBuffer()), true), player("Original", run.urlOf(file.blob)));
  return showAnswer(run, { ...call, file: { name, type: NPY, blob } });
}

const sample = { name: "tensorserve-sample.wav", source: "static/sample.wav" };
export const synthesize = { sample, hears: true, example: { stream: true }, perform };

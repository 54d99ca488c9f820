// Generated text, shown as it arrives.
import { Problem, chunksOf, cutShort } from "./api.js";
import { element, figure } from "./dom.js";
import { showAnswer } from "./results.js";

/** The data of each server-sent event. */
async function* eventsOf(response) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const chunk of chunksOf(response)) {
    const lines = (rest + decoder.decode(chunk, { stream: true })).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
  }
}

async function perform(run, call) {
  if (!call.parameters.stream) return showAnswer(run, call);
  const response = await run.start(call);
  const shown = element("pre", { class: "text", tabindex: 0 });
  run.show(figure("text", shown));
  let [tokens, reason] = [[], null];
  for await (const { error, field, text, ids, finish_reason } of eventsOf(response)) {
    if (error) throw new Problem(error, field);
    shown.append(text ?? "");
    tokens = tokens.concat(ids?.data ?? []);
    reason = finish_reason;
  }
  if (!reason) throw cutShort();
  run.show(element("p", {}, `${tokens.length} tokens; finish_reason: ${reason}`));
  run.offer(new Blob([shown.textContent], { type: "text/plain" }), "generated.txt");
}

export const generate = { example: { prompt: "Once upon a time", max_new_tokens: 40, stream: true }, perform };

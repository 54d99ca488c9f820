// One press of Run. It writes only into its own element, so nothing of it can end up beside another run.
import { JSON_TYPE, NPY, NPZ, WAV, byteSize, chunksOf, fetchJson, requestOf, send } from "./api.js";
import { button, copyable, element, figure, table } from "./dom.js";
import { asCurl, asPython } from "./snippets.js";

const EXTENSIONS = { [JSON_TYPE]: "json", [NPY]: "npy", [NPZ]: "npz", [WAV]: "wav" };
const WAV_HEADER_BYTES = 44;

const excerpt = (text) => (text.length > 60 ? `${text.slice(0, 60)}…` : text);
const assignments = (texts) => Object.entries(texts).map(([name, json]) => `${name} = ${excerpt(json)}`);

/** A streamed WAV has no Content-Length, but its header tells. */
function expectedBytes(response, first) {
  const isWav = response.headers.get("Content-Type") === WAV && first.length >= WAV_HEADER_BYTES;
  return isWav ? 8 + new DataView(first.buffer, first.byteOffset).getUint32(4, true) : response.headers.get("Content-Length");
}

function stepTable(timing) {
  const steps = [...timing.matchAll(/step;desc="([^"]*)";dur=([\d.]+)/g)];
  const rows = steps.map(([, model, time]) => [decodeURIComponent(model), `${time} ms`]);
  return rows.length ? [figure("Steps, in the order in which they ended", table(["Model", "Time"], rows))] : [];
}

export class Run {
  #abort = new AbortController();
  #started = performance.now();
  #clock = setInterval(() => this.#tick(), 100);
  #calls = [];
  #computing = 0;
  #urls = [];
  #request = element("p", { class: "request" });
  #progress = element("progress", { "aria-label": "Progress" });
  #elapsed = element("span");
  #working = element("p", { class: "working" }, this.#progress, this.#elapsed, button("Cancel", () => this.cancel()));
  #timing = element("p", { class: "timing", role: "status" });
  #saves = element("p", { class: "saves" });
  #result = element("div", { class: "result" });
  element = element("article", { "aria-busy": "true" }, this.#request, this.#working, this.#result, this.#saves, this.#timing);

  /** `title` names the model, and `task` is its description. */
  constructor(title, task) {
    Object.assign(this, { title, task, signal: this.#abort.signal });
  }

  #tick() {
    const share = this.#progress.position < 0 ? "" : `${Math.floor(100 * this.#progress.position)}%, `;
    this.#elapsed.textContent = `${share}${((performance.now() - this.#started) / 1000).toFixed(1)} s`;
  }

  #describe() {
    const [{ file, tensors }, { parameters }] = [this.#calls[0], this.#calls.at(-1)];
    const input = file ? `${file.name} (${byteSize(file.blob.size)})` : assignments(tensors).join(", ");
    const settings = assignments(parameters).join(", ");
    this.#request.textContent = `${this.title}${input && ` on ${input}`}${settings && `, with ${settings}`}`;
  }

  show(...nodes) {
    this.#result.append(...nodes);
  }

  urlOf(blob) {
    this.#urls.push(URL.createObjectURL(blob));
    return this.#urls.at(-1);
  }

  offer(blob, name) {
    this.#saves.append(element("a", { href: this.urlOf(blob), download: name }, `Save ${name}`));
  }

  /** The name of a call's result. It is longer than its input's, so it never replaces that. */
  nameFor({ file, accept }, task = this.task.name) {
    const stem = file ? file.name.replace(/\.[^.]*$/, "") : "typed";
    return `${stem}.${task}.${EXTENSIONS[accept]}`;
  }

  /** A request that only helps to show the result, and is no part of the snippets. */
  ask(path, question) {
    return fetchJson(path, { body: JSON.stringify(question), signal: this.signal });
  }

  /** Gives the response, with its body unread. */
  async start(call) {
    const kept = { ...call, parameters: { ...call.parameters } };
    this.#calls.push(kept);
    this.#describe();
    this.#progress.removeAttribute("value");
    const { url, ...request } = requestOf(call);
    const response = await send(url, { ...request, signal: this.signal });
    const seed = response.headers.get("Tensorserve-Seed");
    // With the seed that was drawn, the snippets give this very result.
    if (seed && "seed" in this.task.parameters.properties) kept.parameters.seed = seed;
    this.#describe();
    const timing = response.headers.get("Server-Timing") ?? "";
    // A stream's headers leave before its work is done.
    this.#computing += "stream" in call.parameters ? NaN : Number(timing.match(/compute;dur=([\d.]+)/)?.[1]);
    this.show(...stepTable(timing));
    return response;
  }

  /** Gives the whole answer as a Blob, and offers to save it. */
  async call(call) {
    const [response, chunks] = [await this.start(call), []];
    let received = 0;
    for await (const chunk of chunksOf(response)) {
      chunks.push(chunk);
      received += chunk.length;
      const expected = Number(expectedBytes(response, chunks[0]));
      if (expected) this.#progress.value = received / expected;
    }
    const blob = new Blob(chunks, { type: call.accept });
    this.offer(blob, call.saveAs ?? this.nameFor(call));
    return blob;
  }

  #end(words) {
    if (this.element.ariaBusy === "false") return;
    clearInterval(this.#clock);
    this.#working.remove();
    [this.element.ariaBusy, this.#timing.textContent] = ["false", words];
    if (!this.#calls.length) return;
    const snippets = [copyable("curl", asCurl(this.#calls)), copyable("Python", asPython(this.#calls))];
    this.element.append(element("details", {}, element("summary", {}, "Repeat with curl or Python"), ...snippets));
  }

  succeed() {
    const computing = Number.isNaN(this.#computing) ? "" : `, of which ${this.#computing.toFixed(2)} ms computing`;
    this.#end(`${(performance.now() - this.#started).toFixed(0)} ms${computing}`);
  }

  fail() {
    this.#end("Failed.");
  }

  cancel() {
    this.#abort.abort();
    this.#end("Cancelled.");
  }

  discard() {
    this.cancel();
    this.#urls.forEach(URL.revokeObjectURL);
    this.element.remove();
  }
}

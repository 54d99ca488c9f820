// A task's form beside its latest run.
import { JSON_TYPE, Problem } from "./api.js";
import { element, prose } from "./dom.js";
import { einsum } from "./einsum.js";
import { Form } from "./form.js";
import { avgPool3d, pool } from "./pooling.js";
import { showAnswer } from "./results.js";
import { Run } from "./run.js";
import { generate } from "./text.js";
import { synthesize } from "./waveflow.js";

export const BUILT_IN = "tensorserve";

/** What some tasks add to the form and the result that all get: a Form's options, and `perform`. */
const OPERATIONS = new Map([
  ["avg_pool3d", avgPool3d],
  ["einsum", einsum],
  ["pool", pool],
  ["shuffle_dim", { example: { x: [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12]], axis: 1 } }],
]);
const MODEL_TASKS = new Map([["generate", generate], ["synthesize", synthesize]]);

export const modelPath = ({ name, version }) => `v1/models/${encodeURIComponent(name)}/versions/${version}`;

export class Panel {
  #run;
  #outdated = element("p", { class: "outdated", hidden: "" }, "The form or the version has changed since this run.");
  #output = element("div", {}, this.#outdated);

  constructor(model, task) {
    const { perform = showAnswer, ...options } = (model.platform === BUILT_IN ? OPERATIONS : MODEL_TASKS).get(task.name) ?? {};
    Object.assign(this, { model, task, perform, form: new Form(task, options) });
    const summary = element("p", { class: "summary" }, ...prose(`${task.summary}.`));
    this.element = element("div", {}, summary, element("div", { class: "panel" }, this.form.element, this.#output));
    this.form.element.oninput = this.form.element.onchange = () => (this.#outdated.hidden = !this.#run);
    this.form.element.onsubmit = async (event) => {
      event.preventDefault();
      (await this.submit())?.focus();
    };
  }

  /** Any version that has the same task will do. */
  use(model) {
    if (model.version !== this.model.version) this.#outdated.hidden = !this.#run;
    this.model = model;
  }

  /** Gives the control that is at fault, if one is. */
  async submit() {
    const { model, task, form } = this;
    const builtIn = model.platform === BUILT_IN;
    const path = builtIn ? `v1/${model.name}` : `${modelPath(model)}/${task.name}`;
    this.#run?.discard();
    const run = (this.#run = new Run(builtIn ? model.name : `${model.name} version ${model.version}, ${task.name}`, task));
    this.#output.append(run.element);
    this.#outdated.hidden = true;
    form.clearErrors();
    try {
      const call = { path, ...(await form.read(run.signal)) };
      await this.perform(run, { ...call, saveAs: call.accept === JSON_TYPE ? null : run.nameFor(call) });
      run.succeed();
    } catch (error) {
      if (run.signal.aborted) return;
      run.fail();
      if (error instanceof Problem) return form.showError(error);
      form.showError(new Problem(`The page cannot show this answer (${error.message}). The snippets repeat the request.`));
      reportError(error);
    }
  }

  discard() {
    this.#run?.discard();
  }
}

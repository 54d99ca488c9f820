// A form made from an operation's schema, with its result, timing and errors.
import { asCurl, asPython, perform } from "./api.js";
import { code, element } from "./dom.js";

function controlFor(schema, value) {
  if (schema.enum) {
    const select = element("select", {}, ...schema.enum.map((name) => element("option", {}, name)));
    return Object.assign(select, { value });
  }
  if (schema.type === "boolean") {
    return Object.assign(element("input", { type: "checkbox" }), { checked: value });
  }
  return element("input", { type: "text", value: value ?? "", spellcheck: "false" });
}

export class Panel {
  /** `operation` is from the OpenAPI document. `run` gives the elements that show a result. */
  constructor(name, operation, run) {
    const { schema, example } = operation.requestBody.content["application/json"];
    Object.assign(this, { name, example, schemas: schema.properties, fields: new Map(), parameters: [] });
    this.grid = element("div", { class: "fields" });
    this.error = element("p", { class: "error", role: "alert" });
    this.timing = element("p", { class: "timing", role: "status" });
    this.result = element("div", { class: "result" });
    this.repeat = element("details", { hidden: "" });
    this.form = element("form", {}, this.grid, element("button", {}, "Run"), this.error, this.timing);
    this.submit = (byUser) => this.attempt(run, byUser);
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.submit(true);
    });
    const title = element("h2", { id: `${name}-title` }, `${name}: ${operation.summary}`);
    const columns = element("div", { class: "panel" }, this.form, element("div", {}, this.result, this.repeat));
    document.querySelector("main").append(element("section", { id: name, "aria-labelledby": title.id }, title, columns));
  }

  addField(name, control, help = this.schemas[name].description, wide = true) {
    const id = `${this.name}-${name}`;
    const error = element("p", { class: "error", id: `${id}-error`, role: "alert" });
    control.id = id;
    control.setAttribute("aria-describedby", `${id}-help ${id}-error`);
    const parts = [element("label", { for: id }, name), control, element("small", { id: `${id}-help` }, help), error];
    this.grid.append(element("div", { class: wide ? "field wide" : "field" }, ...parts));
    this.fields.set(name, { control, error });
    return control;
  }

  addTensor(name, value = this.example[name]) {
    return this.addField(name, element("textarea", { rows: 3, spellcheck: "false" }, JSON.stringify(value)));
  }

  /** A field for everything in the schema that has none yet and is not in `omitted`. */
  addParameters(initial = this.example, omitted = []) {
    for (const [name, schema] of Object.entries(this.schemas)) {
      if (this.fields.has(name) || omitted.includes(name)) continue;
      this.addField(name, controlFor(schema, initial[name] ?? schema.default), schema.description, false);
      this.parameters.push(name);
    }
  }

  /** The parameters that differ from their defaults, as text: the server reads and checks them. */
  values() {
    const entries = this.parameters.map((name) => {
      const { control } = this.fields.get(name);
      return [name, control.type === "checkbox" ? String(control.checked) : control.value.trim()];
    });
    return Object.fromEntries(entries.filter(([name, text]) => text && text !== String(this.schemas[name].default)));
  }

  /** A tensor field's text. It is sent as typed, since JavaScript would round large integers. */
  tensorText(name) {
    const text = this.fields.get(name).control.value;
    try {
      JSON.parse(text);
    } catch (error) {
      throw Object.assign(error, { field: name });
    }
    return text;
  }

  async call(call) {
    this.calls.push(call);
    const outcome = await perform(call);
    this.timings.push(outcome.timing);
    return outcome;
  }

  async attempt(run, byUser) {
    if (this.form.ariaBusy === "true") return;
    Object.assign(this, { calls: [], timings: [] });
    for (const { control, error } of this.fields.values()) [control.ariaInvalid, error.textContent] = [null, ""];
    [this.form.ariaBusy, this.error.textContent, this.timing.textContent] = ["true", "", "Running…"];
    try {
      this.result.replaceChildren(...(await run(this)));
      this.timing.textContent = this.timings.join("; then ");
    } catch (failure) {
      const field = this.fields.get(failure.field);
      (field?.error ?? this.error).textContent = failure.message;
      if (field) field.control.ariaInvalid = "true";
      if (byUser) field?.control.focus();
      this.timing.textContent = "";
      this.result.replaceChildren();
    }
    const snippets = [asCurl, asPython].map((write) => code(this.calls.map(write).join("\n")));
    this.repeat.replaceChildren(element("summary", {}, "Repeat with curl or Python"), ...snippets);
    [this.repeat.hidden, this.form.ariaBusy] = [!this.calls.length, "false"];
  }
}

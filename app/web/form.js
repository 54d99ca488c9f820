// The fields of a task, made from its description, and the call that they amount to.
import { JSON_TYPE, NPY, NPZ, Problem, WAV, jsonObject, send } from "./api.js";
import { button, element, prose, select } from "./dom.js";
import { shapeText, sizeOf } from "./tensors.js";
import { isOneText, typedParameter, typedTensor } from "./typed.js";

/** These are no input's or parameter's name. */
const [FILE, FORMAT] = [Symbol("file"), Symbol("format")];
const [MOST_PREFILLED, MOST_FILLED] = [256, 2 ** 20];
const FORMATS = { JSON: JSON_TYPE, ".npz": NPZ, WAV };
let fieldCount = 0;

const optionsOf = (schema) => schema.anyOf ?? [schema];
const spaced = (value) => JSON.stringify(value).replaceAll(",", ", ");
const parameterText = (value) => (Array.isArray(value) ? value.join(", ") : String(value ?? ""));
const smallShape = ({ shape }) => shape.map((length, axis) => (length >= 0 ? length : axis ? 4 : 1));

const fits = (nested, [length, ...rest]) =>
  Array.isArray(nested) ? [-1, nested.length].includes(length) && fits(nested[0], rest) : length === undefined;

function ones(spec) {
  const nest = (inner, length) => `[${Array(length).fill(inner).join(",")}]`;
  return smallShape(spec).reduceRight(nest, spec.dtype === "bool" ? "true" : "1");
}

function initialText(spec, example) {
  if (example === undefined) {
    if (!spec.required) return "";
    if (spec.dtype === "string") return "Hello, world";
    return sizeOf(smallShape(spec)) <= MOST_PREFILLED ? ones(spec) : "";
  }
  if (spec.group === "list") return example.map(spaced).join("\n");
  return spec.dtype === "string" ? [example].flat().join("\n") : spaced(example);
}

function tensorHelp(spec) {
  const facts = [spec.dtype, !spec.description && `shape ${shapeText(spec.shape)}`, !spec.required && "optional"];
  const lined = spec.group === "list" || (spec.dtype === "string" && !isOneText(spec));
  const sentences = [facts.filter(Boolean).join(", ").replace(/.$/, "$&."), spec.description, lined && "One to a line."];
  return prose(sentences.filter(Boolean).join(" "));
}

function parameterControl(schema, value) {
  const shown = parameterText(value ?? schema.default);
  if (schema.type === "boolean") return Object.assign(element("input", { type: "checkbox" }), { checked: shown === "true" });
  const choices = optionsOf(schema).flatMap((option) => option.enum ?? (option.type === "boolean" ? [true, false] : []));
  if (choices.length) return select([...((schema.default ?? null) === null ? [""] : []), ...choices], shown);
  const placeholder = parameterText(schema.default);
  return element("input", { type: "text", value: parameterText(value), placeholder, spellcheck: "false" });
}

export class Form {
  #fields = new Map();
  #grid = element("div", { class: "fields" });
  #error = element("p", { class: "error", role: "alert" });
  element = element("form", {}, this.#grid, element("button", {}, "Run"), this.#error);

  /**
   * `example` fills the fields. `sample` is { name, source }: the server's file for when nothing is given.
   * `hears` says that an audio file will do though the first input is not audio.
   */
  constructor(task, { example = task.example, sample, hears = task.inputs[0]?.audio }) {
    Object.assign(this, { task, sample, hears });
    this.tensors = task.inputs.flatMap((spec) => (spec.members.length ? spec.members : [spec]));
    for (const group of task.inputs) {
      if (!group.members.length) this.#addTensor(group, example[group.name]);
      for (const member of group.members) {
        // A kind's example may have been written for a model of other sizes.
        const given = example[group.name]?.[member.name];
        this.#addTensor(member, fits(given, member.shape) ? given : undefined);
      }
    }
    if (this.tensors.some((spec) => spec.dtype !== "string")) this.#addFile();
    for (const [name, schema] of Object.entries(task.parameters.properties)) {
      this.#add(name, name, parameterControl(schema, example[name]), prose(schema.description ?? ""));
    }
    const formats = ["JSON", ".npz", ...(task.outputs.some((spec) => spec.audio) ? ["WAV"] : [])];
    this.givesText = task.outputs.some((spec) => spec.dtype === "string");
    if (!this.givesText) this.#add(FORMAT, "Result as", select(["Automatic", ...formats]), []);
  }

  #add(name, label, control, help, ...more) {
    const id = (control.id = `field-${fieldCount++}`);
    const error = element("p", { class: "error", id: `${id}-error`, role: "alert" });
    control.setAttribute("aria-describedby", `${id}-help ${id}-error`);
    const wide = control.type === "textarea" || control.type === "file";
    const parts = [element("label", { for: id }, label), control, ...more, element("small", { id: `${id}-help` }, ...help)];
    this.#grid.append(element("div", { class: wide ? "field wide" : "field" }, ...parts, error));
    this.#fields.set(name, { control, error });
  }

  #addTensor(spec, example) {
    const text = this.sample ? "" : initialText(spec, example);
    const control = element("textarea", { rows: text ? 3 : 1, spellcheck: "false" }, text);
    const fillable = spec.required && !text && !this.sample && sizeOf(smallShape(spec)) <= MOST_FILLED;
    const fill = button("Fill with ones", () => {
      control.value = ones(spec);
      control.dispatchEvent(new Event("input", { bubbles: true }));
    });
    this.#add(spec.name, spec.name, control, tensorHelp(spec), ...(fillable ? [fill] : []));
  }

  #addFile() {
    const control = element("input", { type: "file", accept: `.npy,.npz${this.hears ? ",audio/*" : ""}` });
    const remove = button("Remove", () => {
      control.value = "";
      control.dispatchEvent(new Event("change", { bubbles: true }));
    });
    control.onchange = () => {
      remove.hidden = !control.files.length;
      for (const { name } of this.tensors) this.#fields.get(name).control.disabled = !remove.hidden;
    };
    control.onchange();
    const [first] = this.tensors;
    const alone = !first.group && first.dtype !== "string" && this.tensors.slice(1).every((spec) => !spec.required);
    const kinds = [
      this.hears && alone && "an audio file",
      alone && `an .npy of \`${first.name}\``,
      first.group ? `an .npz of the \`${first.name}\` in order` : "an .npz of the inputs by name",
    ];
    const help = prose(`In place of typed values: ${kinds.filter(Boolean).join(", or ")}.`);
    const { name, source } = this.sample ?? {};
    if (source) help.push(" With neither, ", element("a", { href: source, download: name }, "a sample"), " is used.");
    this.#add(FILE, "File", control, help, remove);
  }

  /** Those that differ from their defaults. */
  #parameters() {
    const entries = Object.entries(this.task.parameters.properties).flatMap(([name, schema]) => {
      const { control } = this.#fields.get(name);
      const text = control.type === "checkbox" ? String(control.checked) : control.value;
      if (!text.trim() || text === parameterText(schema.default)) return [];
      return [[name, typedParameter(text, new Set(optionsOf(schema).map((option) => option.type)), name)]];
    });
    return Object.fromEntries(entries);
  }

  #typed(specs) {
    const entries = specs.flatMap((spec) => {
      if (spec.members.length) return [[spec.name, jsonObject(this.#typed(spec.members))]];
      const { value } = this.#fields.get(spec.name).control;
      return value.trim() ? [[spec.name, typedTensor(value, spec)]] : [];
    });
    return Object.fromEntries(entries);
  }

  async #file(chosen, signal) {
    const { name, source } = chosen ?? this.sample;
    const content = chosen ?? (await send(source, { signal }));
    // A copy, so that the result is shown beside what was sent, whatever becomes of the file.
    const bytes = await content.arrayBuffer().catch(() => {
      throw new Problem(`${name} cannot be read, or has changed since it was chosen. Choose it again.`, FILE);
    });
    const type = /\.npz$/i.test(name) ? NPZ : this.hears && !/\.npy$/i.test(name) ? "audio/*" : NPY;
    return { name, source, type, blob: new Blob([bytes]) };
  }

  #suitableFormat(hasFile) {
    const { outputs } = this.task;
    if (outputs.length === 1 && outputs[0].audio) return WAV;
    if (!hasFile || this.givesText) return JSON_TYPE;
    return outputs.length === 1 ? NPY : NPZ;
  }

  /** The call, but for its path. Every field is read before the first wait. */
  async read(signal) {
    const chosen = this.#fields.get(FILE)?.control.files[0];
    const [parameters, tensors] = [this.#parameters(), chosen ? {} : this.#typed(this.task.inputs)];
    const hasFile = Boolean(chosen ?? (this.sample && !Object.keys(tensors).length));
    const accept = FORMATS[this.#fields.get(FORMAT)?.control.value] ?? this.#suitableFormat(hasFile);
    // Only audio and text come in pieces.
    if (accept !== WAV && !this.givesText) delete parameters.stream;
    if (!hasFile) return { parameters, accept, tensors };
    const file = await this.#file(chosen, signal);
    // A recording brings its own.
    if (file.type.startsWith("audio/")) delete parameters.sample_rate;
    return { parameters, accept, file };
  }

  clearErrors() {
    for (const { control, error } of this.#fields.values()) [control.ariaInvalid, error.textContent] = [null, ""];
    this.#error.textContent = "";
  }

  /** Gives the control that is at fault, if one is. */
  showError({ message, field: name }) {
    let field = this.#fields.get(name);
    if (field?.control.disabled) field = this.#fields.get(FILE);
    (field?.error ?? this.#error).textContent = message;
    if (field) field.control.ariaInvalid = "true";
    return field?.control;
  }
}

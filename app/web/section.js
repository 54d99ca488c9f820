// One model: its versions, its tasks, and a panel for each task that has been opened.
import { fetchJson } from "./api.js";
import { element, select, update } from "./dom.js";
import { BUILT_IN, Panel, modelPath } from "./panel.js";

export const linkTo = (...parts) => `#${parts.map(encodeURIComponent).join("/")}`;
export const current = (is) => (is ? { "aria-current": "true" } : {});

export class Section {
  #panels = new Map();
  #asked = 0;
  /** Unset while the section follows the latest version. */
  #version;
  #versions = element("span");
  #tasks = element("nav", { "aria-label": "Tasks" });
  #notice = element("p", { class: "error", role: "alert" });
  #shown = element("div");

  /** `refresh` is to call `follow` soon. */
  constructor(name, refresh) {
    this.#versions.onchange = ({ target }) => {
      this.#version = target.value;
      refresh();
    };
    const heading = element("div", { class: "heading" }, element("h2", {}, name), this.#tasks, this.#versions);
    Object.assign(this, { name, element: element("section", { "aria-label": name }, heading, this.#notice, this.#shown) });
  }

  /** `listed` is the model's entry in the server's list. What was typed outlives a model's absence. */
  async follow(listed, taskName, signal) {
    const asked = ++this.#asked;
    if (!listed?.versions.length) {
      update(this.#notice, listed ? `This model is not served: ${listed.reason}` : "The server has no such model.");
      return;
    }
    const version = listed.versions.includes(this.#version) ? this.#version : listed.versions.at(-1);
    const model = await fetchJson(modelPath({ name: this.name, version }), { signal });
    if (asked !== this.#asked) return;
    update(this.#notice, listed.reason);
    const choice = element("label", {}, "Version ", select(listed.versions, version));
    update(this.#versions, listed.versions.length > 1 ? choice : "");
    const named = (wanted) => model.tasks.find(({ name }) => name === wanted);
    // A text model's first task is its bare network, which few come for.
    const task = named(taskName) ?? named("generate") ?? model.tasks[0];
    const link = ({ name }) => element("a", { href: linkTo(this.name, name), ...current(name === task.name) }, name);
    update(this.#tasks, ...(model.tasks.length > 1 ? model.tasks.map(link) : []));
    this.#open(model, task);
  }

  #open(model, task) {
    let panel = this.#panels.get(task.name);
    if (JSON.stringify(panel?.task) !== JSON.stringify(task)) {
      panel?.discard();
      this.#panels.set(task.name, (panel = new Panel(model, task)));
      // An operation's example costs next to nothing, which cannot be known of a model.
      if (model.platform === BUILT_IN) panel.submit();
    }
    panel.use(model);
    if (panel.element.parentNode !== this.#shown) this.#shown.replaceChildren(panel.element);
  }
}

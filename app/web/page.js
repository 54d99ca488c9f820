// The list of models, kept up to date, and the section that the address names: #MODEL or #MODEL/TASK.
import { Problem, access, fetchJson } from "./api.js";
import { element, update } from "./dom.js";
import { BUILT_IN } from "./panel.js";
import { Section, current, linkTo } from "./section.js";

const FIRST_MODEL = "pool";
const POLL_MS = 2000;
/** A server that is starting holds its list back for up to 20 s. */
const PATIENCE_MS = 30_000;

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const sections = new Map();
let [models, refreshes, nextRefresh] = [[], 0, undefined];

function wanted() {
  // Unlike decodeURIComponent, this takes any address.
  const decoded = (part) => new URLSearchParams(`part=${part}`).get("part");
  const [name, task] = (location.hash.slice(1) || FIRST_MODEL).split("/").map(decoded);
  const able = !models.some((model) => model.name === name) && models.find((model) => model.tasks.includes(name));
  return able ? [able.name, name] : [name, task];
}

function listItem({ name, versions, platform, tasks, reason }) {
  const served = platform === BUILT_IN ? "operation" : `version ${versions.join(", ")}: ${tasks.join(", ")}`;
  const link = element("a", { href: linkTo(name), ...current(name === wanted()[0]) }, element("strong", {}, name));
  if (versions.length) link.append(element("small", {}, served));
  if (reason) link.append(element("small", { class: "reason" }, reason));
  return element("li", { class: reason && reason !== "loading" ? "broken" : "" }, link);
}

async function showWanted(signal) {
  const [name, task] = wanted();
  update(byId("models"), ...models.map(listItem));
  if (!sections.has(name)) sections.set(name, new Section(name, refresh));
  const section = sections.get(name);
  const opens = !main.contains(section.element);
  if (opens) main.replaceChildren(section.element);
  if (opens && location.hash) main.focus({ preventScroll: true });
  try {
    await section.follow(models.find((model) => model.name === name), task, signal);
  } finally {
    if (opens && location.hash) main.scrollIntoView({ block: "nearest" });
  }
}

function showTrouble(message) {
  update(byId("trouble"), message);
  byId("models").classList.toggle("stale", Boolean(message));
  if (message) update(byId("device"), models.length ? "The list of models is the last one that the server gave." : "");
}

async function refresh() {
  clearTimeout(nextRefresh);
  const [turn, signal] = [++refreshes, AbortSignal.timeout(PATIENCE_MS)];
  try {
    const listing = await fetchJson("v1/models", { signal });
    if (turn !== refreshes) return;
    const isStored = (model) => Number(model.platform !== BUILT_IN);
    models = listing.models.sort((a, b) => isStored(a) - isStored(b) || a.name.localeCompare(b.name));
    const place = { cpu: "the CPU", cuda: "a GPU, with CUDA", webgpu: "a GPU, with WebGPU" }[listing.device];
    update(byId("device"), `Running on ${place ?? listing.device}: ${listing.device_reason}.`);
    byId("key-form").hidden = true;
    showTrouble("");
    await showWanted(signal);
  } catch (error) {
    // Asking again with the same key would only fill the server's log.
    if (turn !== refreshes || error.status === 401) return;
    showTrouble(error.message);
    if (!(error instanceof Problem)) reportError(error);
  }
  if (turn === refreshes && !document.hidden) nextRefresh = setTimeout(refresh, POLL_MS);
}

access.addEventListener("refused", ({ detail }) => {
  showTrouble(detail.message);
  byId("key-form").hidden = false;
  byId("key").focus();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  access.key = byId("key").value.trim();
  refresh();
});
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();

import { send, setKey } from "./api.js";
import { element } from "./dom.js";
import { poolingPanel } from "./pooling.js";
import { einsumPanel, shufflePanel } from "./tensors.js";
import { waveflowPanel } from "./waveflow.js";

const byId = (id) => document.getElementById(id);
const { paths } = await (await send("openapi.json")).json();
const quickPanels = [
  poolingPanel(paths["/v1/avg_pool3d"].post),
  einsumPanel(paths["/v1/einsum"].post),
  shufflePanel(paths["/v1/shuffle_dim"].post),
];
const vocoder = waveflowPanel(paths["/v1/models/{name}/synthesize"].post);

function describe({ name, versions, tasks, reason }) {
  const detail = versions.length ? `version ${versions.join(", ")}: ${tasks.join(", ")}` : `unavailable: ${reason}`;
  return element("li", {}, element("strong", {}, name), element("small", {}, detail));
}

async function connect() {
  try {
    const { device, device_reason, models } = await (await send("v1/models")).json();
    byId("device").textContent = `Running on the ${device.toUpperCase()} device: ${device_reason}.`;
    byId("models").replaceChildren(...models.map(describe));
    vocoder.offer(models.filter((model) => model.platform === "waveflow").map((model) => model.name));
    for (const panel of quickPanels) panel.submit();
  } catch (failure) {
    const locked = failure.status === 401;
    const refused = byId("key").value ? "That API key is wrong." : "This server needs an API key.";
    byId("device").textContent = locked ? refused : failure.message;
    if (locked) byId("key-form").hidden = false;
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value);
  connect();
});
connect();

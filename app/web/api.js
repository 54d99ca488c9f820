// Talking to the server, and putting into words whatever goes wrong on the way.

export const [JSON_TYPE, NPY, NPZ, WAV] = ["application/json", "application/x-npy", "application/x-npz", "audio/wav"];

/** Only our own origin can send this unasked, which tells the server so behind any proxy. */
export const OWN_PAGE = { "Tensorserve-Page": "1" };

/** It has a "refused" event, for any request that needed another key. */
export const access = Object.assign(new EventTarget(), { key: "" });

/** A failure whose message is for the user. `field` names the input or parameter at fault. */
export class Problem extends Error {
  constructor(message, field, status) {
    super(message);
    Object.assign(this, { field, status });
  }
}

export const byteSize = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);

function proxyAdvice(status, body) {
  if (status === 413) {
    const size = byteSize(new Blob([body ?? ""]).size);
    return `refused this request of ${size} as too large. Send less, or raise its limit (in nginx, client_max_body_size).`;
  }
  if (status === 502 || status === 503) return "cannot reach it. Check that tensorserve is running, then try again.";
  if (status === 504) return "gave up waiting. Send less, or raise its time limit (in nginx, proxy_read_timeout).";
  return "answered in its place. Check that it passes every path under this page on to tensorserve.";
}

async function refusal(response, body) {
  const { status } = response;
  const { error, field } = (await response.json().catch(() => null)) ?? {};
  if (typeof error !== "string") {
    return new Problem(`Error ${status}: a proxy in front of the server ${proxyAdvice(status, body)}`, null, status);
  }
  if (status !== 401) return new Problem(error, field, status);
  const cause = access.key ? "That API key is wrong." : "This server needs an API key.";
  return new Problem(`${cause} Enter the key at the top of the page.`, null, status);
}

export async function send(path, { body, headers, signal } = {}) {
  const { key } = access;
  // A header holds bytes, one to a character.
  const authorization = key && { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
  const method = body === undefined ? "GET" : "POST";
  const request = { method, body, signal, cache: "no-store", headers: { ...headers, ...OWN_PAGE, ...authorization } };
  const response = await fetch(path, request).catch(() => {
    throw new Problem("The server does not answer. Check that tensorserve is running and can be reached, then try again.");
  });
  if (response.ok) return response;
  const problem = await refusal(response, body);
  if (response.status === 401 && key === access.key) {
    access.dispatchEvent(new CustomEvent("refused", { detail: problem }));
  }
  throw problem;
}

export async function fetchJson(path, request) {
  return (await send(path, request)).json().catch(() => {
    throw new Problem("The answer is not tensorserve's, or was cut short. If a proxy wants a login, reload the page.");
  });
}

export const cutShort = () =>
  new Problem("The answer was cut short. The server stopped, failed or ran out of time; its log says which.");

export async function* chunksOf(response) {
  const reader = response.body.getReader();
  for (;;) {
    const { done, value } = await reader.read().catch(() => Promise.reject(cutShort()));
    if (done) return;
    yield value;
  }
}

function queryOf(parameters) {
  const pairs = Object.entries(parameters).map(([name, json]) => {
    const text = json.startsWith('"') ? JSON.parse(json) : json.replace(/^\[(.*,.*)\]$/, "$1").replaceAll(" ", "");
    return [name, text];
  });
  return pairs.length ? `?${new URLSearchParams(pairs)}`.replaceAll("%2C", ",") : "";
}

export const jsonObject = (members) =>
  `{${Object.entries(members).map(([name, json]) => `${JSON.stringify(name)}: ${json}`).join(", ")}}`;

/**
 * The HTTP request of a call, which is { path, parameters, accept, saveAs } with `tensors` or a `file`.
 * Parameters and tensors are JSON texts by name, since JavaScript would round large integers.
 * A file is { name, type, blob }, with a `source` path if the server has it.
 */
export function requestOf({ path, parameters, tensors, file, accept }) {
  return {
    url: new URL(file ? path + queryOf(parameters) : path, location.href).href,
    headers: { "Content-Type": file?.type ?? JSON_TYPE, Accept: accept },
    body: file?.blob ?? jsonObject({ ...tensors, ...parameters }),
  };
}

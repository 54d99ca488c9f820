// Requests, and the curl and Python that repeat them.
let key = "";

export function setKey(text) {
  key = text.trim();
}

export async function send(path, { body, headers = {} } = {}) {
  const authorization = key ? { Authorization: `Bearer ${key}` } : {};
  // Only our own origin can send this unasked, which tells the server so behind any proxy.
  headers = { ...headers, "Tensorserve-Page": "1" };
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(path, { method, body, headers: { ...headers, ...authorization } });
  if (response.ok) return response;
  const { error, field } = await response.json();
  throw Object.assign(new Error(error), { field, status: response.status });
}

/** `call` has a path, and either `json` text or a `body` with its `file`, `type`, `accept` and `saveAs`. */
export async function perform(call) {
  const start = performance.now();
  const response = await send(call.path, { body: call.json ?? call.body, headers: headersOf(call) });
  const blob = await response.blob();
  const compute = response.headers.get("Server-Timing").match(/compute;dur=([\d.]+)/)[1];
  const timing = `${(performance.now() - start).toFixed(0)} ms, of which ${compute} ms computing`;
  return { blob, timing, headers: response.headers };
}

export const withQuery = (path, values) =>
  Object.keys(values).length ? `${path}?${new URLSearchParams(values)}` : path;

const headersOf = (call) =>
  call.json ? { "Content-Type": "application/json" } : { "Content-Type": call.type, Accept: call.accept };

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const urlOf = (call) => new URL(call.path, location.href).href;

export function asCurl(call) {
  const parts = [`curl ${shellQuoted(urlOf(call))}`];
  if (key) parts.push('-H "Authorization: Bearer $TENSORSERVE_API_KEY"');
  if (call.json) return [...parts, `-d ${shellQuoted(call.json)}`].join(" \\\n  ");
  for (const [name, value] of Object.entries(headersOf(call))) parts.push(`-H '${name}: ${value}'`);
  parts.push(`--data-binary ${shellQuoted(`@${call.file}`)} -o ${call.saveAs}`);
  return parts.join(" \\\n  ");
}

export function asPython(call) {
  const text = JSON.stringify;
  const headers = Object.entries(headersOf(call)).map(([name, value]) => `${text(name)}: ${text(value)}`);
  if (key) headers.push('"Authorization": "Bearer " + os.environ["TENSORSERVE_API_KEY"]');
  return [
    `import ${key ? "os, " : ""}httpx`,
    "response = httpx.post(",
    `    ${text(urlOf(call))},`,
    `    content=${call.json ? text(call.json) : `open(${text(call.file)}, "rb").read()`},`,
    `    headers={${headers.join(", ")}},`,
    "    timeout=None,",
    ").raise_for_status()",
    call.json ? "print(response.json())" : `open(${text(call.saveAs)}, "wb").write(response.content)`,
  ].join("\n");
}

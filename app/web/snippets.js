// The curl and Python that repeat calls. Both stop at an error, show it, and then write no file.
import { access, requestOf } from "./api.js";

const LONGEST_ARGUMENT = 30_000;
const SHELL_SAVE = `save() {
  out=$1; shift
  curl -sS --fail-with-body -o "$out.part" "$@" && mv "$out.part" "$out" && return
  head -c 999 "$out.part" >&2; rm -f "$out.part"; return 1
}`;
const PYTHON_CALL = `def call(url, body=None, headers={}):
    try:
        return urlopen(Request(url, body, headers)).read()
    except HTTPError as error:
        raise SystemExit(f"{error}: {error.read().decode()}")`;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const sampleUrl = (file) => new URL(file.source, location.href).href;

function curlCommands(call) {
  const { url, headers, body } = requestOf(call);
  const { file, saveAs } = call;
  const parts = [`${saveAs ? `save ${quoted(`./${saveAs}`)}` : "curl -sS --fail-with-body"} ${quoted(url)}`];
  if (access.key) parts.push('-H "Authorization: Bearer $TENSORSERVE_API_KEY"');
  parts.push(Object.entries(headers).map(([name, value]) => `-H '${name}: ${value}'`).join(" "));
  const piped = !file && body.length > LONGEST_ARGUMENT;
  parts.push(`--data-binary ${piped ? "@-" : quoted(file ? `@./${file.name}` : body)}`);
  const post = (piped ? `printf %s ${quoted(body)} |\n` : "") + parts.join(" \\\n  ");
  return file?.source ? [`save ${quoted(`./${file.name}`)} ${quoted(sampleUrl(file))}`, post] : [post];
}

export function asCurl(calls) {
  const commands = calls.flatMap(curlCommands).join(" &&\n");
  return calls.some((call) => call.saveAs || call.file?.source) ? `${SHELL_SAVE}\n${commands}` : commands;
}

function pythonStatements(call) {
  const { url, headers, body } = requestOf(call);
  const { file, saveAs } = call;
  const text = JSON.stringify;
  const pairs = Object.entries(headers).map(([name, value]) => `${text(name)}: ${text(value)}`);
  if (access.key) pairs.push('"Authorization": b"Bearer " + os.environ["TENSORSERVE_API_KEY"].encode()');
  let content = `${text(body)}.encode()`;
  if (file) content = file.source ? `call(${text(sampleUrl(file))})` : `Path(${text(file.name)}).read_bytes()`;
  const use = saveAs ? `Path(${text(saveAs)}).write_bytes(answer)` : "print(answer.decode())";
  return `answer = call(\n    ${text(url)},\n    ${content},\n    {${pairs.join(", ")}},\n)\n${use}`;
}

export function asPython(calls) {
  const imports = [
    access.key && "import os",
    calls.some((call) => call.saveAs || call.file) && "from pathlib import Path",
    "from urllib.error import HTTPError",
    "from urllib.request import Request, urlopen",
  ];
  return [imports.filter(Boolean).join("\n"), PYTHON_CALL, ...calls.map(pythonStatements)].join("\n\n");
}

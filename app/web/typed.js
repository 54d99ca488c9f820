// Turning what people type or paste into JSON text: JSON itself, Python's lists, and what NumPy prints.
import { Problem } from "./api.js";

const STRING = /"(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"/;
const TOKEN = new RegExp(String.raw`${STRING.source}|[[\](){}:\n]|[^\s,[\](){}:]+`, "g");
const NUMBER = /^([+-]?)(?=\.?\d)0*(\d*)(?:(\.)(\d*))?(e[+-]?\d+)?$/i;
const WORDS = new Map(Object.entries({ nan: "NaN", inf: "Infinity", infinity: "Infinity" }));
const CLOSERS = new Map(["[]", "()", "{}"].map((pair) => [...pair]));

const listOf = (items) => `[${items.join(", ")}]`;

function scalar(word) {
  const number = word.match(NUMBER);
  if (number) {
    const [, sign, whole, point, fraction, exponent = ""] = number;
    return `${sign === "-" ? sign : ""}${whole || 0}${point ? `.${fraction || 0}` : ""}${exponent}`;
  }
  if (/^(true|false)$/i.test(word)) return word.toLowerCase();
  const special = WORDS.get(word.toLowerCase().replace(/^[+-]/, ""));
  if (special) return `"${word[0] === "-" && special !== "NaN" ? "-" : ""}${special}"`;
  return word.match(STRING)?.[0] === word ? word : null;
}

/** The values that stand side by side in `text`. Bare numbers that share a line are one list. */
export function typedValues(text, field) {
  const tokens = text.matchAll(TOKEN);
  function refuse(token, cause) {
    const line = text.slice(0, token.index).split("\n").length;
    throw new Problem(`Line ${line}: ${cause}. Write numbers in brackets, such as [[1, 2.5], [NaN, 4]].`, field);
  }

  function value(token) {
    const [word] = token;
    if (/^(…|\.\.\.)$/.test(word)) refuse(token, "the dots stand for values that were left out");
    if (/^[\])}]$/.test(word)) refuse(token, `this ${word} closes nothing`);
    if (!CLOSERS.has(word)) return scalar(word) ?? refuse(token, `“${word.slice(0, 30)}” is not a number`);
    const items = [];
    for (let next; (next = tokens.next().value)?.[0] !== CLOSERS.get(word); ) {
      if (!next) refuse(token, `a ${word} is never closed`);
      if (next[0] !== "\n" && !(word === "{" && next[0] === ":")) items.push(value(next));
    }
    if (word !== "{") return listOf(items);
    const isPaired = items.length % 2 === 0 && items.every((item, i) => i % 2 || item.startsWith('"'));
    if (!isPaired) refuse(token, "braces hold names in double quotes, each with its value");
    return `{${items.map((item, i) => (i % 2 ? `: ${item}` : `${i ? ", " : ""}${item}`)).join("")}}`;
  }

  const runs = [[]];
  for (const token of tokens) {
    if (CLOSERS.has(token[0])) runs.push([value(token)], []);
    else if (token[0] === "\n") runs.push([]);
    else runs.at(-1).push(value(token));
  }
  return runs.filter((run) => run.length).map((run) => (run.length > 1 ? listOf(run) : run[0]));
}

export const isOneText = ({ dtype, shape }) => dtype === "string" && shape.every((length) => length === 1);

function typedStrings(text, spec) {
  const nested = (json, depth) => "[".repeat(depth) + json + "]".repeat(depth);
  if (isOneText(spec)) return nested(JSON.stringify(text), spec.shape.length);
  if (/^\s*\[[\s[]*".*\]\s*$/s.test(text)) return typedValues(text, spec.name)[0];
  return listOf(text.replace(/\n+$/, "").split("\n").map((line) => nested(JSON.stringify(line), spec.shape.length - 1)));
}

export function typedTensor(text, spec) {
  if (spec.dtype === "string") return typedStrings(text, spec);
  const values = typedValues(text, spec.name);
  return spec.group === "list" || values.length !== 1 ? listOf(values) : values[0];
}

/** `types` are the JSON types that it takes. What fits none stays text, for the server to refuse by name. */
export function typedParameter(text, types, name) {
  const listed = types.has("array") && /^\s*[[(]/.test(text);
  if (types.has("string") && !listed) return JSON.stringify(text);
  const words = listed ? [] : text.split(/[\s,]+/).filter(Boolean).map(scalar);
  if (words.includes(null)) return JSON.stringify(text);
  if (listed) return typedValues(text, name)[0];
  return words.length === 1 && (types.has("integer") || !types.has("array")) ? words[0] : listOf(words);
}

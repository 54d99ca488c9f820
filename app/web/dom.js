/** Make an element. Children that are strings stay text. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const figure = (caption, ...content) =>
  element("figure", {}, element("figcaption", {}, caption), ...content);

export const code = (text) => element("pre", { tabindex: 0 }, text);

/** The server's descriptions mark code with backticks. */
export const prose = (text) => text.split("`").map((part, i) => (i % 2 ? element("code", {}, part) : part));

export const button = (label, onclick) =>
  Object.assign(element("button", { type: "button", class: "quiet" }, label), { onclick });

export function select(names, value = names[0]) {
  const options = names.map((name) => element("option", { value: name }, name));
  return Object.assign(element("select", {}, ...options), { value });
}

export function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const made = element("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells)));
  return element("div", { class: "scrolls" }, made);
}

/** Replacing what has not changed would drop the focus and the selection. */
export function update(parent, ...children) {
  const next = element("div", {}, ...children);
  if (next.innerHTML !== parent.innerHTML) parent.replaceChildren(...next.childNodes);
}

export function copyable(label, text) {
  const block = code(text);
  const copy = button("Copy", async () => {
    getSelection().selectAllChildren(block);
    // Pages on plain HTTP have no navigator.clipboard.
    const copied = await (navigator.clipboard?.writeText(text).then(() => true, () => false) ?? document.execCommand("copy"));
    copy.textContent = copied ? "Copied" : "Selected: copy it by hand";
    setTimeout(() => (copy.textContent = "Copy"), 3000);
  });
  return element("figure", { class: "copyable" }, element("figcaption", {}, label, copy), block);
}

// Building the page. Strings become text nodes, and never markup.

export const $ = (id) => document.getElementById(id);

export function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const TAGS = { removed: "del", added: "ins", favoured: "mark" };

/** Each stretch is a text and its kind. */
export const marked = (stretches) => stretches.map(([text, kind]) => (kind ? make(TAGS[kind], {}, text) : text));

/** Each choice is a value, or a value and its caption. */
export function offer(select, choices, chosen) {
  const pairs = choices.map((each) => (Array.isArray(each) ? each : [each, each]));
  const listed = JSON.stringify(pairs);
  if (select.dataset.listed !== listed) {
    select.replaceChildren(...pairs.map(([value, caption]) => make("option", { value }, caption)));
    select.dataset.listed = listed;
  }
  select.value = chosen ?? "";
}

/** The second half of a double click does nothing. */
export const once = (action) => (event) => (event.detail > 1 ? event.preventDefault() : action(event));

/** Bring a node into view, unless the visitor is typing. */
export function reveal(node) {
  if (document.activeElement.matches(":read-write")) return;
  node.focus({ preventScroll: true });
  node.scrollIntoView({ block: "nearest" });
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

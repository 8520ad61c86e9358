// One rewritten text, as parts that the visitor decides on. A part with no status lies between two passages.

import { make, marked, once } from "./dom.js";
import { change, onChange, state } from "./state.js";
import { aim, target } from "./target.js";
import { isWorking, note, work } from "./work.js";

export const STATUSES = {
  unchecked: "The text was reworded freely, and nothing checked it.",
  failed: "The text could not be rewritten, and is unchanged.",
};

const SAID = { edited: "Your wording: ", refused: "The original stays: ", accepted: "Accepted: " };

/** A part's `text` is the model's latest draft. Its `wording` is what the visitor decided on, which no draw changes. */
const textOf = (part) => part.wording ?? part.text;
const isOpen = (part) => Boolean(part.reason) && !part.decision;

export const resultOf = (review) => review.parts.map(textOf).join("");

/** The reasons that nobody has dealt with yet. */
export const openReasons = (review) =>
  [...review.parts.filter(isOpen).map((part) => part.reason), !review.isRead && review.doubt].filter(Boolean);

/** The decisions on a review, with "not reviewed" for each change or flag that has none. */
export function decisionsOf(review) {
  const asking = review.parts.filter((part) => part.changes || part.reason || part.decision);
  return [...new Set(asking.map((part) => part.decision ?? "not reviewed"))];
}

/** Say what a review or a table's run was made for, and whether that has changed since. */
export const originOf = (made, key) => `${made.aim}.${made.key === key ? "" : " The input or a setting has changed."}`;

/** Replace `state[name]` by what `draw` gives. Until then it stays in view, and takes no edit, which would be lost. */
export async function replace(name, key, draw) {
  const held = document.querySelectorAll(".outcome, #history");
  for (const each of held) each.inert = true;
  try {
    change(state, { [name]: { ...(await draw()), key, aim: aim() } });
  } finally {
    for (const each of held) each.inert = false;
  }
}

/** Return the parts after an edit of the whole result. */
export function editWhole(review, after) {
  const before = resultOf(review);
  const shorter = Math.min(before.length, after.length);
  let [head, tail] = [0, 0];
  while (head < shorter && before[head] === after[head]) head++;
  while (head + tail < shorter && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  let [start, typed] = [0, after.slice(head, after.length - tail)];
  return review.parts.map((part) => {
    const text = textOf(part);
    const [from, to] = [head - start, before.length - tail - start];
    start += text.length;
    // What is typed just before a passage belongs to it, and not to the space in front.
    const isLater = from > text.length || (from === text.length && !part.status && part !== review.parts.at(-1));
    if (isLater || to < 0) return part;
    const edit = text.slice(0, Math.max(from, 0)) + typed + text.slice(to);
    typed = "";
    return edit === text ? part : { ...part, decision: "edited", wording: edit };
  });
}

/** Return a new draft of a part, or nothing if the draw gave none. */
async function drawAgain(job, review, part) {
  const drawn = await job.ask("rewrite", { target: target(), text: part.source, again: true });
  const text = resultOf(drawn);
  const doubted = drawn.parts.find((each) => each.reason);
  if (text === part.source) return note(`That draw gave no rewrite. ${doubted?.reason ?? STATUSES.already}`);
  if (text === part.text) return note("That draw gave the same text. Draw again, or edit it.");
  const status = doubted?.status === "unchecked" ? "unchecked" : doubted ? "closer" : "reached";
  const reason = doubted?.reason ?? (review.doubt ? null : drawn.doubt);
  const writer = [...new Set(drawn.parts.map((each) => each.writer).filter(Boolean))].join(" and ");
  return { text, status, reason, writer, changes: drawn.parts.flatMap((each) => each.changes ?? [[each.text, null]]) };
}

/** Call `show` whenever `read` gives a new value. The node stays, and so do the focus and the caret in it. */
function live(node, read, show) {
  let shown;
  node.update = () => read() !== shown && show((shown = read()));
  node.update();
  node.classList.add("live");
  return node;
}

onChange(() => document.querySelectorAll(".live").forEach((node) => node.update()));

function card(review, index) {
  const part = () => review.parts[index];
  const set = (values, box) => change(review, { parts: review.parts.with(index, { ...part(), ...values }) }, box);
  const button = (caption, action, more) => make("button", { onclick: once(action), ...more }, caption);
  const isApproved = () => ["accepted", "edited"].includes(part().decision);

  function decide(decision, wording) {
    if (part().decision === "edited" && !confirm("Discard your wording of this passage?")) return;
    showBox(false);
    set({ decision, wording });
  }

  function showBox(isShown) {
    (isShown ? kept : box).replaceWith(isShown ? box : kept);
    edit.textContent = isShown ? "Done" : "Edit";
    if (isShown) box.focus();
  }

  async function again(job) {
    const drawn = await drawAgain(job, review, part());
    if (drawn) set(drawn);
  }

  const kept = make("p", { className: "prose" });
  const box = make("textarea", { ariaLabel: "Your wording" });
  box.oninput = () => set({ decision: "edited", wording: box.value }, box);
  const draft = make("p", { className: "prose" });
  const hint = make("p", { className: "hint" });
  const accept = button("Accept", () => (isApproved() ? showBox(false) : decide("accepted", part().text)));
  const refuse = button("Refuse", () => decide("refused", part().source));
  const edit = button("Edit", () => showBox(!box.isConnected));
  const draw = button("Draw again", () => work("Drawing again", again), { className: "starts" });
  draw.ariaDisabled = isWorking();
  const use = button("Use the draft", () => decide("accepted", part().text));
  const buttons = make("div", { className: "buttons" }, accept, refuse, edit, draw, use);
  const node = make("div", { className: "card" }, kept, draft, hint, buttons);

  return live(node, part, (now) => {
    node.classList.toggle("open", isOpen(now));
    if (box.value !== textOf(now)) box.value = textOf(now);
    kept.hidden = textOf(now) === now.text;
    kept.replaceChildren(make("b", {}, SAID[now.decision]), textOf(now));
    draft.classList.toggle("unused", !kept.hidden);
    draft.replaceChildren(...marked(now.changes ?? [[now.text, null]]));
    const status = make("span", { className: `status ${now.status}`, title: STATUSES[now.status] }, now.status);
    hint.replaceChildren(status, now.reason ?? STATUSES[now.status], now.writer ? ` Written by ${now.writer}.` : "");
    accept.hidden = !now.changes;
    accept.ariaPressed = isApproved();
    refuse.hidden = !(now.changes || now.reason || now.decision);
    refuse.textContent = now.changes ? "Refuse" : "Keep the original";
    refuse.ariaPressed = now.decision === "refused";
    draw.hidden = now.status === "already";
    use.hidden = !now.changes || kept.hidden || !isApproved();
  });
}

function doubtCard(review) {
  const box = make("input", { type: "checkbox", onchange: () => change(review, { isRead: box.checked }) });
  const label = make("label", { className: "check" }, box, "I have read it");
  const node = make("div", { className: "card" }, make("p", {}, review.doubt), label);
  return live(node, () => Boolean(review.isRead), (isRead) => {
    box.checked = isRead;
    node.classList.toggle("open", !isRead);
  });
}

function between(review, index) {
  const node = make("p", { className: "between prose" });
  return live(node, () => textOf(review.parts[index]).trim(), (text) => (node.textContent = text));
}

export function cards(review) {
  const nodes = review.parts.map((part, index) => (part.status ? card : between)(review, index));
  return review.doubt ? [doubtCard(review), ...nodes] : nodes;
}

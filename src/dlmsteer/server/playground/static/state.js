// All that the visitor has typed and decided, and the way back. The tab keeps it over a reload.

import { $ } from "./dom.js";
import { note } from "./work.js";

const KEY = `dlmsteer 2 ${location.pathname}`;
let typingIn = null;

function stored() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY));
  } catch {
    return null;
  }
}

export const state = stored() ?? { undo: [], redo: [], owner: crypto.getRandomValues(new Uint32Array(4)).join("-") };

function save() {
  for (const kept of [state, { ...state, undo: [], redo: [] }]) {
    try {
      return sessionStorage.setItem(KEY, JSON.stringify(kept));
    } catch {} // the storage is full
  }
  note("The browser cannot store your work, so copy or download it before you reload.");
}

/** Save, and let each part of the page bring itself up to date. */
export function changed() {
  save();
  $("history").hidden = !state.undo.length && !state.redo.length;
  for (const name of ["undo", "redo"]) $(name).disabled = !state[name].length;
  document.dispatchEvent(new Event("changed"));
}

export const onChange = (show) => document.addEventListener("changed", show);

/** What a step can change. A stored step names one by its place here. */
const holders = () => [state, state.review, ...(state.run?.rows ?? []).map((row) => row.review)];

/** Take a step, and return the one that takes it back. */
function take(step) {
  const holder = holders()[step.place];
  const old = Object.fromEntries(Object.keys(step.values).map((name) => [name, holder[name] ?? null]));
  Object.assign(holder, step.values);
  state.tab = step.tab;
  return { ...step, values: old };
}

/** Give the state, or a review in it, new values that can be undone. Typing on in one `box` is one step. */
export function change(holder, values, box = null) {
  const place = holders().indexOf(holder);
  if (place < 0) return; // Undo took the review away while a draw was under way
  const back = take({ place, values, tab: state.tab });
  if (!box || box !== typingIn) state.undo.push(back);
  typingIn = box;
  state.redo = [];
  changed();
}

for (const [name, opposite] of [["undo", "redo"], ["redo", "undo"]]) {
  $(name).onclick = () => {
    state[opposite].push(take(state[name].pop()));
    typingIn = null;
    changed();
  };
}
addEventListener("focusout", () => (typingIn = null));
addEventListener("input", () => (state.isTouched = true), { capture: true });
// A page cannot tell a reload from the closing of its tab, which drops the state.
addEventListener("beforeunload", (event) => (state.isTouched || state.undo.length) && event.preventDefault());

// The tab that the page opens on: one text toward each class, and a slider that replays how they unmasked.

import { $, make, marked, once } from "./dom.js";
import { onChange, state } from "./state.js";
import { target } from "./target.js";
import { ask } from "./work.js";

let running = null; // the latest comparison. It holds up no other tab
let drafts = new Map(); // by label: for each passage, its tokens at every step
let prefix = ""; // the text that the drafts continue

const rows = (texts) =>
  texts.flatMap(([label, stretches]) => [make("dt", {}, label), make("dd", { className: "prose" }, ...marked(stretches))]);

function showStep(step) {
  const last = Math.max(...[...drafts.values()].flat().map((steps) => steps.length - 1));
  Object.assign($("step"), { max: last, value: step ?? last });
  const shown = +$("step").value;
  const draftOf = (passages) => passages.flatMap((steps) => steps[shown] ?? steps.at(-1));
  $("step-shown").textContent = `${shown} of ${last}`;
  $("steps").replaceChildren(...rows([...drafts].map(([label, passages]) => [label, [[prefix], ...draftOf(passages)]])));
  $("replay").hidden = false;
}

function hear({ label, part, draft }) {
  if (!draft) return;
  if (!drafts.has(label)) drafts.set(label, []);
  (drafts.get(label)[part] ??= []).push(draft);
  $("compare-note").textContent = "Writing…";
  showStep();
}

async function compare() {
  running?.abort();
  const own = (running = new AbortController());
  drafts = new Map();
  prefix = "";
  $("replay").hidden = true;
  $("compared").replaceChildren();
  $("compare-note").textContent = "Starting. The first comparison may wait for its model to load.";
  try {
    const answer = await ask("compare", { target: target(), text: state.source }, own.signal, hear);
    prefix = answer.prefix;
    $("compared").replaceChildren(...rows(answer.texts));
    $("compare-note").textContent = `${answer.note} Steering made a lit word at least twice as likely.`;
    showStep(Math.ceil($("step").max / 2)); // where both masks and words are in view
  } catch (error) {
    if (!own.signal.aborted) $("compare-note").textContent = error.message;
  }
}

export function startCompare(setup) {
  $("source").maxLength = setup.limits.source;
  $("compare").onclick = once(compare);
  $("step").oninput = () => showStep($("step").value);
  onChange(() => !running && state.tab === "compare-tab" && compare());
}

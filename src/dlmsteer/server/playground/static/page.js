// Starts the page. It also has the tabs that only show something: Generate and Cues.

import { startCompare } from "./compare.js";
import { $, make, marked, once, reveal } from "./dom.js";
import { STATUSES } from "./review.js";
import { changed, onChange, state } from "./state.js";
import { startTable } from "./table.js";
import { startTarget, target } from "./target.js";
import { startText } from "./text.js";
import { ask, note, request, work } from "./work.js";

/** Tie each box to the state's entry of the same name. */
function startBoxes(defaults) {
  for (const [name, value] of Object.entries(defaults)) {
    state[name] ??= value;
    $(name).oninput = () => {
      state[name] = $(name).value;
      changed();
    };
    onChange(() => $(name).value !== state[name] && ($(name).value = state[name]));
  }
}

function startTabs() {
  state.tab ??= "compare-tab";
  for (const tab of document.querySelectorAll("[role=tab]")) {
    const panel = $(tab.getAttribute("aria-controls"));
    tab.onclick = () => {
      state.tab = panel.id;
      changed();
    };
    onChange(() => {
      panel.hidden = state.tab !== panel.id;
      tab.setAttribute("aria-selected", !panel.hidden);
    });
  }
}

function startGenerate(setup) {
  const sides = [$("steered"), $("unsteered")];

  async function write(job) {
    for (const side of sides) side.replaceChildren();
    $("drafts").hidden = false;
    reveal($("drafts"));
    const body = { target: target(), prompt: state.prompt, tokens: +state.tokens, seed: +state.seed };
    await job.ask("generate", body, ({ side, draft }) => draft && sides[side].replaceChildren(...marked(draft)));
  }

  $("drafts-writer").textContent = `Written by ${setup.model}.`;
  $("tokens").max = setup.limits.tokens;
  $("write").onclick = once(() => {});
  $("generate").onsubmit = (event) => {
    event.preventDefault();
    work("Writing", write);
  };
}

function startCues() {
  let wanted = null;
  onChange(async () => {
    const { attribute, upload, label } = target();
    const own = state.tab === "cues-tab" ? JSON.stringify([attribute, upload, label]) : null;
    if (own === wanted || !(wanted = own)) return;
    $("cues").replaceChildren();
    $("cues-about").textContent = "";
    const words = await ask("cues", { attribute, upload, label }).catch((error) => note(error.message));
    if (!words || own !== wanted) return;
    $("cues-about").textContent = words.length
      ? `The words that most set “${label}” apart from the other classes, strongest first. Steering favours them.`
      : "This target has no list of words.";
    $("cues").replaceChildren(...words.map((word) => make("li", {}, word)));
  });
}

try {
  const setup = await (await request("setup")).json();
  $("model").textContent = `Steering ${setup.model}`;
  Object.assign(STATUSES, setup.statuses);
  startTarget(setup);
  startBoxes({ text: "", style: "", strength: "0", preset: setup.preset, suffix: ".xlsx" });
  startBoxes({ source: setup.source, prompt: "The hotel", tokens: `${setup.tokens}`, seed: "0" });
  for (const start of [startTabs, startCompare, startText, startTable, startGenerate, startCues]) start(setup);
  changed();
  document.querySelector("main").hidden = false;
} catch (error) {
  note(error.message);
}

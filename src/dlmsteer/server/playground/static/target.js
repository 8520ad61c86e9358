// The controls that every tab shares: what to steer toward, and the visitor's own attribute.

import { $, count, offer } from "./dom.js";
import { changed, onChange, state } from "./state.js";
import { note, work } from "./work.js";

const [NONE, OWN] = ["none", "own"];
let setup;

const choiceOf = (name) => `offered ${name}`;

/** The attribute that the page opens on is only a suggestion, and gives way to a style in words. */
const choice = () => state.attribute ?? (state.style?.trim() ? NONE : choiceOf(setup.first));
const offeredAs = (value) => setup.attributes.find((each) => choiceOf(each.name) === value);
const attribute = () => (choice() === OWN ? state.own : offeredAs(choice()));

/** The target as the server takes it. */
export function target() {
  const chosen = attribute();
  const named = chosen?.upload ? { upload: chosen.upload } : { attribute: chosen?.name };
  const steered = chosen && { ...named, label: state.label, strength: chosen.has_strength ? +state.strength : 0 };
  return { ...steered, style: state.style.trim(), preset: state.preset };
}

/** The whole target, in words. */
export function aim() {
  const { label, strength, style } = target();
  const steered = label && `${label} (${attribute().name}${strength ? `, strength ${strength}` : ""})`;
  return `Target: ${[steered, style && `“${style}”`].filter(Boolean).join(" and ") || "none yet"}`;
}

/** What a result was made from. */
export const keyOf = (...inputs) => JSON.stringify([target(), ...inputs]);

/** The class stays if the attribute has it, and so does a text of the visitor's own. */
function settle() {
  const chosen = attribute();
  if (!chosen) return;
  if (!chosen.classes.includes(state.label)) state.label = chosen.label;
  const examples = new Map(Object.entries(setup.examples));
  if (state.text === undefined || [...examples.values()].includes(state.text)) {
    state.text = examples.get(state.label.toLowerCase()) ?? state.text;
  }
}

/** Run the controls of the table `state[name]`. `use` gets each file or sheet that the server has read. */
export function startUpload(name, columns, use, onColumn = () => {}) {
  const file = $(`${name}-file`);
  const sheet = $(`${name}-sheet`);

  async function read(title, ask) {
    await work(`Reading ${title}`, async (job) => {
      const found = await ask(job);
      const earlier = [state[name], state.run].find((each) => each?.upload === found.upload);
      for (const column of columns) found[column] = earlier?.[column] ?? found[column];
      await use(found, job);
    });
    file.value = "";
    changed();
  }

  function send(job) {
    const [chosen] = file.files;
    const most = setup.limits.upload;
    if (chosen.size > most) throw new Error(`${chosen.name} is over the limit of ${most / 1e6} MB.`);
    return job.ask(`upload?${new URLSearchParams({ name: chosen.name, owner: state.owner })}`, chosen);
  }

  file.onchange = () => file.files.length && read(file.files[0].name, send);
  const pick = (job) => job.ask("sheet", { upload: state[name].upload, sheet: sheet.value });
  sheet.onchange = () => read(sheet.value, pick);
  for (const column of columns) {
    $(`${name}-${column}`).onchange = (event) => {
      state[name][column] = event.target.value;
      changed();
      onColumn();
    };
  }
  onChange(() => {
    const table = state[name];
    $(`${name}-name`).textContent = table ? `${table.name}, ${count(table.rows, "row")}` : "";
    $(`${name}-ready`).hidden = !table;
    if (!table) return;
    sheet.parentNode.hidden = !table.sheet;
    offer(sheet, table.sheets, table.sheet);
    for (const column of columns) offer($(`${name}-${column}`), [["", "Pick one"], ...table.columns], table[column]);
  });
}

function adopt({ attribute: own }) {
  Object.assign(state, { own, attribute: OWN });
  settle();
  changed();
}

async function fit(job) {
  const { upload, text_column, label_column } = state.corpus;
  if (!text_column || !label_column) return note("Pick the column with the texts, and the one with their labels.");
  adopt(await job.ask("fit", { upload, text_column, label_column }));
}

function useCorpus(read, job) {
  const hasOneColumn = read.columns?.length < 2 && read.sheets.length < 2;
  if (hasOneColumn) throw new Error(`${read.name} has only one column. Add another, with the labels.`);
  state.corpus = read.attribute ? null : read;
  return read.attribute ? adopt(read) : fit(job);
}

function show() {
  const chosen = attribute();
  const offered = setup.attributes.map((each) => [choiceOf(each.name), each.name]);
  const own = state.own ? [[OWN, `your ${state.own.name}`]] : [];
  offer($("attribute"), [...offered, ...own, [NONE, "none: only the style in words"]], chosen ? choice() : NONE);
  offer($("label"), chosen?.classes ?? [], state.label);
  $("label-box").hidden = !chosen || state.tab === "compare-tab";
  $("strength-box").hidden = !chosen?.has_strength;
  $("strength-shown").textContent = +state.strength || "auto";
  for (const each of document.querySelectorAll(".aim")) each.textContent = aim();
}

export function startTarget(given) {
  setup = given;
  if (!setup.presets.includes(state.preset)) state.preset = setup.preset;
  offer($("preset"), setup.presets);
  settle();
  $("style").maxLength = setup.limits.style;
  for (const name of ["attribute", "label", "strength"]) {
    $(name).onchange = () => {
      state.attribute = $("attribute").value;
      state[name] = $(name).value;
      settle();
      changed();
    };
  }
  const learn = () => work(`Learning from ${state.corpus.name}`, fit);
  startUpload("corpus", ["text_column", "label_column"], useCorpus, learn);
  onChange(show);
}

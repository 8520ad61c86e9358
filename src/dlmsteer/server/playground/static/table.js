// The tab that rewrites a column of a table. Each row is kept as it arrives, so stopped work can go on.

import { $, count, make, offer, once, reveal } from "./dom.js";
import { cards, decisionsOf, openReasons, originOf, replace, resultOf } from "./review.js";
import { changed, onChange, state } from "./state.js";
import { keyOf, startUpload, target } from "./target.js";
import { note, work } from "./work.js";

const AT_ONCE = 4; // rows, which then share the model's steps. A browser opens six connections to a server.
let drawn = { run: null, rows: new Set() };

const key = () => keyOf(state.table?.upload, state.table?.text_column);
const isCurrent = () => state.run?.key === key();
const isFlagged = (row) => openReasons(row.review).length > 0;
const waiting = (run) => run.rows.filter((row) => !row.review);
const canGoOn = () => isCurrent() && waiting(state.run).length > 0;

/** Add the rows that are not yet shown at the end, flagged ones first. So nothing moves under a finger. */
function placeNewRows(run) {
  if (drawn.run !== run) {
    drawn = { run, rows: new Set() };
    $("rows").replaceChildren();
  }
  const fresh = run.rows.filter((row) => row.review && !drawn.rows.has(row));
  for (const row of fresh.sort((one, other) => isFlagged(other) - isFlagged(one))) {
    const heading = make("h3", {}, `Row ${run.rows.indexOf(row) + 1}`);
    $("rows").append(make("article", { className: "row" }, heading, ...cards(row.review)));
    drawn.rows.add(row);
  }
}

function show() {
  const { table, run } = state;
  const whole = `Rewrite ${count(table?.rows ?? 0, "row")}${isCurrent() ? " again" : ""}`;
  $("rewrite-table").textContent = canGoOn() ? `Go on with ${count(waiting(run).length, "row")}` : whole;
  $("table-review").hidden = !run;
  if (!run) return;
  const done = run.rows.filter((row) => row.review);
  const flagged = `${done.filter(isFlagged).length || "none"} flagged for review`;
  $("table-summary").textContent = `${done.length} of ${count(run.rows.length, "row")} done,\n${flagged}`;
  $("table-origin").textContent = `${run.name}. ${originOf(run, key())}`;
  placeNewRows(run);
}

async function rewrite(job) {
  const { upload, name, text_column } = state.table;
  if (!text_column) throw new Error("Pick the column to rewrite.");
  if (!canGoOn()) {
    if (state.run && !confirm(`Replace the review of ${state.run.name}, with its edits and decisions?`)) return;
    const origin = { upload, name, text_column, again: isCurrent() };
    await replace("run", key(), async () => ({ ...origin, rows: await job.ask("rows", { upload, text_column }) }));
  }
  const run = state.run;
  const queue = waiting(run);

  function report() {
    const [done, total] = [run.rows.length - waiting(run).length, run.rows.length];
    job.progress(`Rewriting: ${done} of ${total} done`, done, total);
    changed();
  }

  async function takeRows() {
    for (let row; (row = queue.shift()); report()) {
      row.review = await job.ask("rewrite", { target: target(), text: row.text, again: run.again });
    }
  }

  report();
  reveal($("table-review"));
  await Promise.all(Array.from({ length: AT_ONCE }, takeRows));
}

function reviewed({ review }) {
  if (!review) return { output: null, review: "not rewritten", needs_review: true, review_reason: "The work was stopped." };
  const [decisions, reasons] = [decisionsOf(review), openReasons(review)];
  const hasFailed = review.parts.some((part) => part.status === "failed" && !part.decision);
  return {
    output: hasFailed ? null : resultOf(review),
    review: hasFailed ? "not rewritten" : decisions.length > 1 ? "mixed" : (decisions[0] ?? "not reviewed"),
    needs_review: reasons.length > 0,
    review_reason: reasons[0] ?? null,
  };
}

async function download(job) {
  const { upload, name } = state.run;
  const suffix = state.suffix;
  const reply = await job.request("download", { upload, suffix, rows: state.run.rows.map(reviewed) });
  const href = URL.createObjectURL(await reply.blob());
  make("a", { href, download: `${name.replace(/\.\w+$/, "")}-reviewed${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function startTable(setup) {
  offer($("suffix"), setup.suffixes);
  startUpload("table", ["text_column"], (read) => {
    if (read.attribute) throw new Error(`${read.attribute.name} is an attribute, and not a table.`);
    state.table = read;
    state.suffix = setup.suffixes.find((each) => read.name.toLowerCase().endsWith(each)) ?? ".xlsx";
    note(`Read ${count(read.rows, "row")} of ${read.name}.${read.text_column ? "" : " Pick the column to rewrite."}`);
  });
  $("sort").onclick = () => {
    drawn.run = null;
    show();
  };
  $("rewrite-table").onclick = once(() => work("Rewriting", rewrite));
  $("download").onclick = once(() => work("Writing the file", download));
  onChange(show);
}

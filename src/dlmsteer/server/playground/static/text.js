// The tab that rewrites one text.

import { $, count, once, reveal } from "./dom.js";
import { cards, editWhole, openReasons, originOf, replace, resultOf } from "./review.js";
import { change, onChange, state } from "./state.js";
import { keyOf, target } from "./target.js";
import { note, work } from "./work.js";

let drawn = null;

const isCurrent = () => state.review?.key === keyOf(state.text);

function show() {
  const review = state.review;
  $("text-review").hidden = !review;
  $("rewrite").textContent = isCurrent() ? "Rewrite it again" : "Rewrite it";
  if (!review) return;
  if (drawn !== review) $("parts").replaceChildren(...cards((drawn = review)));
  const changes = count(review.parts.filter((part) => part.changes).length, "change");
  $("text-summary").textContent = `${changes}, ${openReasons(review).length || "none"} flagged for review`;
  $("text-origin").textContent = originOf(review, keyOf(state.text));
  if ($("result").value !== resultOf(review)) $("result").value = resultOf(review);
}

async function rewrite(job) {
  const isDecided = state.review?.isRead || state.review?.parts.some((part) => part.decision);
  if (isDecided && !confirm("Replace your review, with its edits and decisions?")) return;
  const body = { target: target(), text: state.text, again: isCurrent() };
  await replace("review", keyOf(state.text), () => job.ask("rewrite", body));
  reveal($("text-review"));
}

async function copy() {
  // Browsers give the clipboard only to pages on localhost or HTTPS.
  let isCopied = await navigator.clipboard?.writeText($("result").value).then(() => true, () => false);
  if (!isCopied) {
    $("result").select();
    isCopied = document.execCommand("copy");
    $("result").selectionEnd = 0; // or the next key would replace it all
    $("copy").focus();
  }
  note(isCopied ? "Copied." : "The browser does not let this page copy. Select the result, and copy it from there.");
}

export function startText() {
  $("rewrite").onclick = once(() => work("Rewriting and checking", rewrite));
  $("copy").onclick = copy;
  $("result").oninput = () => change(state.review, { parts: editWhole(state.review, $("result").value) }, $("result"));
  onChange(show);
}

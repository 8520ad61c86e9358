// Asking the server, and the bar that stays in view to say how that is going.

import { $, once } from "./dom.js";

const UNREACHABLE = "The server cannot be reached. Nothing on this page is lost, so try again in a moment.";
let running = null;
let notes = [];

function showBar() {
  $("working").hidden = !running;
  $("told").hidden = !notes.length;
  $("notes").textContent = notes.join("\n");
  for (const each of document.querySelectorAll("fieldset")) each.disabled = isWorking();
  for (const each of document.querySelectorAll(".starts")) each.ariaDisabled = isWorking(); // which keeps the focus
}

export function note(...messages) {
  notes = [...new Set([...notes, ...messages])];
  showBar();
}

function forget() {
  notes = [];
  showBar();
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

/** Post a file or an object, or with neither get. */
export async function request(route, body, signal) {
  const json = { headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const posted = body && { method: "POST", ...(body instanceof Blob ? { body } : json) };
  const address = new URL(`playground/${route}`, location.origin + location.pathname);
  const reply = await fetch(address, { signal, ...posted }).catch(unreachable);
  if (!reply.ok) throw new Error((await reply.json().catch(() => null))?.error?.message ?? UNREACHABLE);
  return reply;
}

/** Return the answer of the reply's last line. `hear` gets the lines before it. */
export async function ask(route, body, signal, hear = () => {}) {
  const reader = (await request(route, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) throw new Error(UNREACHABLE);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.map((each) => JSON.parse(each))) {
      if (!line.notes) hear(line);
      else if (line.error) throw new Error(line.error);
      else return note(...line.notes), line.answer;
    }
  }
}

export const isWorking = () => Boolean(running);

/** Do one piece of work at a time, with a clock and a Stop button. `steps` gets the means to ask and to report. */
export async function work(title, steps) {
  if (running) return;
  const own = (running = new AbortController());
  const [began, bar] = [Date.now(), $("working").querySelector("progress")];
  const tick = () => ($("clock").textContent = `${Math.round((Date.now() - began) / 1000)} s`);
  const clock = setInterval(tick, 1000);
  const say = (text = title) => ($("doing").textContent = text);

  function hearLoading(line) {
    if ("loading" in line) say(line.loading ? "Loading the models, once. This can take a minute." : title);
  }

  function progress(text, done, total) {
    title = text;
    bar.max = total;
    if (done) bar.value = done;
    say();
  }

  bar.removeAttribute("value");
  for (const show of [forget, tick, say]) show();
  try {
    await steps({
      ask: (route, body, hear = hearLoading) => ask(route, body, own.signal, hear),
      request: (route, body) => request(route, body, own.signal),
      progress,
    });
  } catch (error) {
    note(own.signal.aborted ? "Stopped." : error.message);
  } finally {
    own.abort();
    clearInterval(clock);
    running = null;
    showBar();
  }
}

$("stop").onclick = once(() => running?.abort());
$("dismiss").onclick = forget;

"use strict";

const PAUSE_MS = 2000;
// Figures are marked as old once an answer is this late. The request itself may take longer.
const LATE_MS = 2000;
const TIMEOUT_MS = 15000;
const TICK_MS = 250;
const STATES = {
  drained: "The server is draining. It serves the contexts that it has, and opens no new ones.",
  stopping: "The server is stopping. It opens no new contexts, and exits when its work is done.",
};
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const element = (id) => document.getElementById(id);
const count = (number) => Math.round(number).toLocaleString("en");
const text = (title, value) => ({ title, value, style: "" });
const number = (title, value) => ({ title, value, style: "number" });

// The token lives only here, so it goes when the page does.
let watching = null;

function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), UNITS.length - 1);
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${count(seconds / 3600)} h`;
}

// Only a change is written, or a screen reader would say it again at every tick.
function say(id, message) {
  if (element(id).textContent !== message) element(id).textContent = message;
  element(id).hidden = !message;
}

// Behind a pool's proxy, a label ends with its node's address.
const short = (label) => label.split(".")[0];

function closer(tenant, label) {
  const button = Object.assign(document.createElement("button"), { textContent: "Close" });
  button.ariaLabel = `Close ${short(label)} of ${tenant}`;
  button.addEventListener("click", () => closeContext(watching, tenant, label));
  return button;
}

function meter(value, max) {
  return Object.assign(document.createElement("meter"), { max, high: 0.9 * max, value });
}

function fill(id, rows, columns) {
  // `append` makes a string a text node, so no name is ever read as markup.
  const line = (tag, content) => {
    const row = document.createElement("tr");
    for (const column of columns) {
      const cell = row.appendChild(document.createElement(tag));
      cell.className = column.style;
      cell.dataset.title = column.title;
      cell.append(content(column));
    }
    return row;
  };
  const table = element(id);
  const focused = table.contains(document.activeElement) && document.activeElement.ariaLabel;
  table.replaceChildren();
  if (!rows.length) {
    table.createTBody().insertRow().insertCell().append("None");
    return;
  }
  table.createTHead().append(line("th", (column) => column.title));
  table.createTBody().append(...rows.map((row) => line("td", (column) => column.value(row))));
  const again = [...table.querySelectorAll("button")].find((x) => x.ariaLabel === focused);
  again?.focus({ preventScroll: true });
}

// How fast an operator's total grew since the overview before. Nothing, if the server restarted.
function rates(overview, previous) {
  const elapsed = overview.status.uptime_seconds - previous?.status.uptime_seconds;
  const before = new Map(previous?.operators.map((row) => [row.name, row]));
  return (row, field, format) => {
    if (overview.run !== previous?.run || !(elapsed > 0)) return "…";
    return format(Math.max(row[field] - (before.get(row.name)?.[field] ?? 0), 0) / elapsed);
  };
}

function show(overview, previous) {
  const { status } = overview;
  const rate = rates(overview, previous);
  element("summary").textContent = [
    `Seen as ${status.tenant}`,
    `version ${status.version}`,
    `${status.device} (${status.instruction_set}), ${status.threads} threads`,
    `${bytes(status.allocated_bytes)} of ${bytes(status.limit_bytes)}`,
    `up ${duration(status.uptime_seconds)}`,
  ].map((fact) => fact.replace(/(?<=\d) /g, "\u00a0")).join(" · ");
  fill("running", overview.running, [
    text("Tenant", (x) => x.tenant),
    text("Context", (x) => short(x.context)),
    text("Operator", (x) => x.name),
    number("Running for", (x) => `${x.seconds.toFixed(1)} s`),
    number("", (x) => closer(x.tenant, x.context)),
  ]);
  fill("tenants", overview.tenants, [
    text("Tenant", (x) => x.name),
    text("Share of its limit", (x) => meter(x.allocated_bytes + x.overhead_bytes, x.limit_bytes)),
    number("Tensors", (x) => bytes(x.allocated_bytes)),
    number("Overhead", (x) => bytes(x.overhead_bytes)),
    number("Peak", (x) => bytes(x.peak_bytes)),
    number("Limit", (x) => bytes(x.limit_bytes)),
    number("Contexts", (x) => count(x.contexts)),
    number("Queued batches", (x) => count(x.queued_batches)),
    number("Queued bytes", (x) => bytes(x.queued_bytes)),
  ]);
  fill("contexts", overview.contexts, [
    text("Tenant", (x) => x.tenant),
    text("Context", (x) => short(x.label)),
    number("Memory", (x) => bytes(x.allocated_bytes)),
    number("Buffers", (x) => count(x.buffers)),
    number("Queued batches", (x) => count(x.queued_batches)),
    number("Silent for", (x) => duration(x.silent_seconds)),
    number("Lease", (x) => (x.one_call ? "one call" : duration(x.lease))),
    number("", (x) => closer(x.tenant, x.label)),
  ]);
  fill("tensors", overview.tensors, [
    text("Tenant", (x) => x.tenant),
    text("Context", (x) => (x.published ? "published" : x.context)),
    text("Layout", (x) => `${x.dtype} [${x.shape.join(", ")}]`),
    number("Size", (x) => bytes(x.nbytes)),
  ]);
  fill("operators", overview.operators, [
    text("Primitive", (x) => x.name),
    number("Calls/s", (x) => rate(x, "calls", (calls) => calls.toFixed(1))),
    number("Busy", (x) => rate(x, "seconds", (share) => `${(100 * share).toFixed(1)}%`)),
    number("Calls", (x) => count(x.calls)),
    number("Time", (x) => `${x.seconds.toFixed(3)} s`),
  ]);
  element("figures").hidden = false;
}

function showAge() {
  if (!watching) return;
  const { previous, shownAt, askedAt, failure } = watching;
  const since = (time) => duration(Math.max(Date.now() - time, 0) / 1000);
  const late = askedAt && Date.now() - askedAt > LATE_MS;
  const problem = failure || (late ? "The server is not answering." : "");
  const old = shownAt ? " These figures are old." : "";
  say("age", shownAt ? `Updated ${since(shownAt)} ago` : "");
  say("problem", problem && `${problem}${old} Trying again.`);
  say("state", (!problem && STATES[previous?.state]) || "");
  element("figures").classList.toggle("stale", problem !== "");
}

function noteRestart(overview, { previous, shownAt }) {
  if (!previous || previous.run === overview.run) return;
  const started = Date.now() - 1000 * overview.status.uptime_seconds;
  const time = new Date(started).toLocaleTimeString();
  const restarted = `The server restarted at ${time}. The contexts that it had are gone.`;
  say("restart", started > shownAt ? restarted : "Another server now answers at this address.");
}

function watch(session, problem = "") {
  watching = session;
  for (const table of document.querySelectorAll("table")) table.replaceChildren();
  for (const id of ["age", "state", "restart", "closed"]) say(id, "");
  say("problem", problem);
  element("summary").textContent = element("token").value = "";
  element("figures").hidden = true;
  element("login").hidden = session !== null;
  element("forget").hidden = session === null;
  if (session) refresh(session);
}

// Gives `status`, and either the `answer` or a `failure` in words.
async function ask(session, method, path) {
  let response;
  try {
    response = await fetch(path, {
      method,
      headers: { authorization: `Bearer ${session.token}`, accept: "application/json" },
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    const { status, ok } = response;
    const answer = status === 204 ? null : await response.json();
    if (ok) return { status, answer };
    return { status, failure: `The server refused: ${answer.error.message}.` };
  } catch (error) {
    if (error.name === "TimeoutError") return { failure: "The server is not answering." };
    if (!response) return { failure: "The server cannot be reached." };
    return { failure: `The answer (HTTP ${response.status}) is not an opwire server's.` };
  }
}

async function refresh(session) {
  if (watching !== session) return;
  session.askedAt = Date.now();
  const { status, answer, failure } = await ask(session, "GET", "v1/overview");
  if (watching !== session) return;
  if (status === 401) return watch(null, "The token is wrong or revoked.");
  setTimeout(refresh, PAUSE_MS, session);
  Object.assign(session, { askedAt: null, failure });
  if (answer) {
    noteRestart(answer, session);
    show(answer, session.previous);
    Object.assign(session, { previous: answer, shownAt: Date.now() });
  }
  showAge();
}

async function closeContext(session, tenant, label) {
  const which = `${short(label)} of ${tenant}`;
  if (!confirm(`Close the context ${which}? Its work stops, and its tensors are lost.`)) return;
  const { failure } = await ask(session, "DELETE", `v1/contexts/${encodeURIComponent(label)}`);
  if (watching === session) say("closed", failure ?? `The context ${which} is closed.`);
}

element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // Mail and chat put quotes and invisible marks round a token. Only ASCII can be part of one.
  const token = element("token").value.replace(/^[\s\p{Cf}“”„‘’«»]+|[\s\p{Cf}“”„‘’«»]+$/gu, "");
  const odd = token.match(/[^ -~]/u);
  if (odd) watch(null, `No token has the character “${odd[0]}”. Copy it again as plain text.`);
  else watch({ token });
});
element("forget").addEventListener("click", () => watch(null));
setInterval(showAge, TICK_MS);

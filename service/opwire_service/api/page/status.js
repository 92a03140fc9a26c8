"use strict";

const PAUSE_MS = 2000;
const PATIENCE_MS = 30000;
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
      cell.append(content(column));
    }
    return row;
  };
  const body = rows.map((row) => line("td", (column) => column.value(row)));
  element(id).replaceChildren(line("th", (column) => column.title), ...body);
}

// How fast an operator's total grew since the overview before. Nothing, if the server restarted.
function rates(overview, previous) {
  const elapsed = overview.status.uptime_seconds - previous?.status.uptime_seconds;
  const before = new Map(previous?.operators.map((row) => [row.name, row]));
  return (row, field, format) =>
    elapsed > 0 ? format((row[field] - (before.get(row.name)?.[field] ?? 0)) / elapsed) : "…";
}

function show(overview, previous) {
  const { status } = overview;
  const rate = rates(overview, previous);
  element("summary").textContent = [
    `Seen as ${status.tenant}`,
    `version ${status.version}`,
    `${status.device} (${status.instruction_set}), ${status.threads} threads`,
    `${bytes(status.allocated_bytes)} of ${bytes(status.limit_bytes)}`,
    `up ${count(status.uptime_seconds / 60)} min`,
  ].join(" · ");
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
    text("Context", (x) => `${x.label}…`),
    number("Memory", (x) => bytes(x.allocated_bytes)),
    number("Buffers", (x) => count(x.buffers)),
    number("Queued batches", (x) => count(x.queued_batches)),
    number("Silent for", (x) => `${count(x.silent_seconds)} s`),
    number("Lease", (x) => `${count(x.lease)} s`),
  ]);
  fill("tensors", overview.tensors, [
    text("Tenant", (x) => x.tenant),
    text("Context", (x) => (x.published ? "published" : `${x.context}…`)),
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
  element("problem").textContent = "";
  element("figures").hidden = false;
}

function watch(session, problem = "") {
  watching = session;
  for (const table of document.querySelectorAll("table")) table.replaceChildren();
  element("summary").textContent = element("token").value = "";
  element("problem").textContent = problem;
  element("figures").hidden = true;
  element("login").hidden = session !== null;
  element("forget").hidden = session === null;
  if (session) refresh(session, null);
}

async function refresh(session, previous) {
  if (watching !== session) return;
  try {
    const response = await fetch("v1/overview", {
      headers: { authorization: `Bearer ${session.token}`, accept: "application/json" },
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    const answer = await response.json();
    if (watching !== session) return;
    if (response.status === 401) return watch(null, "The token is wrong or revoked.");
    if (!response.ok) throw new Error(answer.error.message);
    show(answer, previous);
    previous = answer;
  } catch (error) {
    if (watching !== session) return;
    element("problem").textContent = `No fresh figures (${error.message}). Trying again.`;
  }
  setTimeout(refresh, PAUSE_MS, session, previous);
}

element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  watch({ token: element("token").value.trim() });
});
element("forget").addEventListener("click", () => watch(null));

// Shows `/status`, again and again. All figures and findings are the gateway's: nothing is kept here.

import { chart } from "./chart.js";
import { html, number, percent, plural, rate } from "./elements.js";
import { pools, tenants } from "./lists.js";

const EVERY = 2000; // ms, which is the step of the gateway's history
const PATIENCE = 8000;
// Relative, for a proxy's path prefix, but without any credentials that the page's URL has.
const STATUS = new URL("status?history", location.origin + location.pathname);

const layer = (field, label, tone = field) => ({ field, label, tone });
const CHARTS = {
  traffic: {
    title: "Answers per second",
    layers: [
      layer("goodput", "on time", "good"),
      layer("late", "late", "warn"),
      layer("refused", "refused", "bad"),
      layer("failed", "failed", "faint"),
    ],
    format: number,
    least: 2,
  },
  refusals: {
    title: "Refusal rate",
    layers: [layer("refused_share", "of all attempts", "bad")],
    format: percent,
    least: 0.1,
  },
  queue: {
    title: "Queue",
    layers: ["high", "normal", "low"].map((priority) => layer(priority, priority)),
    format: number,
    least: 4,
  },
};

const part = (id) => document.getElementById(id);
let latest = null;
let heard = null;

function tiles({ recent, queued, running, max_queued, orphans }) {
  const cost = recent.cost_per_million_tokens;
  return [
    ["Goodput", rate(recent.goodput), `${percent(recent.on_time)} on time`],
    ["Refused", percent(recent.refused_share), rate(recent.refused)],
    ["Queued", number(queued), `limit ${number(max_queued)}`],
    ["Running", number(running), "calls on replicas"],
    ["Retries joined", rate(recent.joined), `${number(orphans)} awaited`],
    ["Work wasted", percent(recent.wasted_share), "of tokens"],
    ...(cost ? [["Cost", number(cost), "per 1M tokens delivered"]] : []),
  ].map(([label, value, note]) =>
    html("div", "panel", html("h2", "", label), html("strong", "", value), html("small", "", note)),
  );
}

function finding({ severity, title, evidence, advice }) {
  const lines = evidence.map((line) => html("p", "", line));
  const words = advice.split("`").map((text, index) => (index % 2 ? html("code", "", text) : text));
  return html("article", severity, html("h2", "", title), ...lines, html("p", "faint", ...words));
}

function verdict(text, tone) {
  Object.assign(part("verdict"), { textContent: text, className: tone });
  document.title = `${text} · Tidegate`;
}

function draw() {
  if (!latest) return;
  part("tiles").replaceChildren(...tiles(latest));
  part("findings").replaceChildren(...latest.findings.map(finding));
  tenants(part("tenants"), part("more"), latest.tenants, part("filter").value);
  pools(part("pools"), latest.pools);
  for (const [id, settings] of Object.entries(CHARTS)) chart(part(id), settings, latest.history);
}

function announce({ findings, ready, mode, gateways, state, recent }) {
  const grave = findings.some(({ severity }) => severity === "critical");
  if (!ready) verdict("Not ready", "bad");
  else if (findings.length) verdict(plural(findings.length, "finding"), grave ? "bad" : "warn");
  else verdict("Healthy", "good");
  part("about").textContent = [
    `mode: ${mode}`,
    plural(gateways, "gateway"),
    `state: ${state}`,
    `figures of the last ${recent.seconds} s`,
    heard,
  ].join(" · ");
}

async function poll() {
  const response = await fetch(STATUS, { signal: AbortSignal.timeout(PATIENCE) }).catch(() => null);
  const status = response?.ok ? await response.json().catch(() => null) : null;
  setTimeout(poll, EVERY);
  // Old figures on a wall must not pass for live ones.
  document.body.classList.toggle("stale", !status);
  if (!status) return verdict(heard ? `No answer since ${heard}` : "No answer", "bad");
  [latest, heard] = [status, new Date().toLocaleTimeString("en-GB")];
  announce(status);
  draw();
}

addEventListener("resize", draw);
part("filter").addEventListener("input", draw);
poll();

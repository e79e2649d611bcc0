// Tenants and replicas. However many there are, those in trouble come first.

import { duration, html, meter, number, percent, plural, rate } from "./elements.js";

const MOST_TENANTS = 10;
const ROOMY = 9; // replicas that are shown with all their figures
const PRIORITIES = ["high", "normal", "low"];

const hasObjective = ({ slo }) => Boolean(slo.ttft || slo.tpot);
const missing = (tenant) => hasObjective(tenant) && (tenant.recent?.on_time ?? 1) < 0.9;
const traffic = ({ recent }) => (recent ? recent.goodput + recent.late + recent.refused : 0);

export function tenants(body, more, all, filter) {
  const matching = Object.entries(all)
    .filter(([name]) => name.toLowerCase().includes(filter.toLowerCase()))
    .sort(([, a], [, b]) => missing(b) - missing(a) || traffic(b) - traffic(a));
  // The chosen few keep a fixed order, so that rows do not jump as their traffic wavers.
  const rank = (tenant) => PRIORITIES.indexOf(tenant.priority) - 3 * missing(tenant);
  const shown = matching
    .slice(0, MOST_TENANTS)
    .sort(([one, a], [other, b]) => rank(a) - rank(b) || one.localeCompare(other));
  body.replaceChildren(...shown.map(([name, tenant]) => tenantRow(name, tenant)));
  const hidden = matching.length - shown.length;
  more.textContent = hidden ? `and ${number(hidden)} more` : "";
}

function tenantRow(name, tenant) {
  const { priority, slo } = tenant;
  const recent = tenant.recent ?? {};
  const tone = missing(tenant) ? "bad" : hasObjective(tenant) ? "good" : "faint";
  const against = (mean, limit) =>
    html(
      "td",
      limit && mean > limit ? "bad" : "",
      duration(mean),
      limit && html("small", "", ` / ${duration(limit)}`),
    );
  return html(
    "tr",
    "",
    Object.assign(html("td", "name", name), { title: name }),
    html("td", "", html("span", `key ${priority}`, priority)),
    html("td", "", meter(recent.on_time, tone), percent(recent.on_time)),
    against(recent.first_token, slo.ttft),
    against(recent.time_per_token, slo.tpot),
    html("td", "", rate(recent.goodput)),
    html("td", "", rate(recent.refused)),
  );
}

export function pools(panel, all) {
  const count = Object.values(all).flatMap((pool) => Object.keys(pool.replicas)).length;
  panel.classList.toggle("dense", count > ROOMY);
  panel.replaceChildren(...Object.entries(all).flatMap(([name, pool]) => poolBlock(name, pool)));
}

function poolBlock(name, { replicas, recent, desired_replicas }) {
  const members = Object.entries(replicas).sort(([, a], [, b]) => troubled(b) - troubled(a));
  const facts = [
    `${members.filter(([, replica]) => replica.state === "up").length} of ${members.length} up`,
    `${desired_replicas} desired`,
    recent.prefix_hit_rate !== null && `prefix hits ${percent(recent.prefix_hit_rate)}`,
    recent.cost_per_million_tokens && `${number(recent.cost_per_million_tokens)} per 1M tokens`,
  ];
  return [
    html("h2", "", html("span", "name", name), html("small", "", facts.filter(Boolean).join(" · "))),
    html("div", "replicas", ...members.map(([url, replica]) => replicaCard(url, replica))),
  ];
}

const troubled = (replica) => replica.state !== "up" || Boolean(replica.canary_mismatch);

function replicaCard(url, replica) {
  const { state, engine, calls, kv_usage, seconds_per_token, canary_mismatch } = replica;
  const word = state === "up" && canary_mismatch ? "differs" : state;
  const tone = { up: "good", draining: "warn" }[word] ?? "bad";
  const figures = [`KV ${percent(kv_usage)}`, plural(calls, "call")];
  if (seconds_per_token && calls) figures.push(`${duration(seconds_per_token)}/token`);
  const card = html(
    "div",
    `replica is-${word}`,
    html("span", "name", html("bdi", "", url.replace(/^https?:\/\//, ""))),
    html("b", tone, word),
    meter(kv_usage, kv_usage >= 0.9 ? "warn" : "high"),
    html("small", "", figures.join(" · ")),
  );
  return Object.assign(card, { title: [url, engine, word, ...figures].join(" · ") });
}

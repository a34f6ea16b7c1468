// Draws each section of the page.

import { UNKNOWN, bytes, counted, element, fill, keyed, milliseconds, table, whole } from "./draw.js";

const SVG = "http://www.w3.org/2000/svg";

export function showSections(status) {
  const sections = [summary, move, slotMap, shardTable, hotKeyTables, crossSlotTable, atomicTable, fleetTable, eventTable];
  for (const show of sections) show(status);
}

function masterLabel(address, shards) {
  const swatch = element("span", "swatch");
  swatch.style.background = shards.find((shard) => shard.address === address)?.colour ?? "";
  return element("span", "node", swatch, address ?? UNKNOWN);
}

function condition({ failed, down, problem, health }) {
  if (down) return element("span", "bad", failed ? " failed" : " silent");
  if (problem) return element("span", "warn", " refuses connections");
  if (health?.replication_link_up === false) return element("span", "warn", " not in sync");
  const lag = health?.replication_lag_bytes;
  return Number.isFinite(lag) ? element("span", "quiet", ` lag ${bytes(lag)}`) : "";
}

function summary({ scrape }) {
  fill("version", scrape.samples("build_info")[0]?.labels.version ?? "");
  const figures = [
    ["Requests/s", whole(scrape.rate("requests_total"))],
    ["Errors/s", whole(scrape.rate("errors_total"))],
    ["Mean latency", milliseconds(scrape.latency(""))],
    ["Clients", whole(scrape.sum("client_connections"))],
    ["Redirects", whole(scrape.sum("redirects_total"))],
    ["Requests held", whole(scrape.sum("held_requests"))],
  ];
  const tile = ([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value));
  fill("summary", ...figures.map(tile));
}

function move({ fleet: { follower, members }, crossSlot, scrape }) {
  const isStandalone = scrape.sum("serves_standalone") > 0;
  document.getElementById("move").hidden = !follower && !isStandalone;
  const home = members.find((member) => member.is_self).serves_from;
  const route = follower && `${follower.kind} from ${follower.from} to ${follower.to}`;
  fill("move-route", route ?? `clients are served from ${home}`);
  const bar = ({ keys_done, keys_total }) => {
    const filled = element("div");
    filled.style.width = `${keys_total > 0 ? (100 * keys_done) / keys_total : 100}%`;
    filled.style.background = "currentColor";
    return element("div", "track", filled);
  };
  const stage = ({ stage }) => (stage === "following" ? "In step" : stage === "copying" ? "Copying" : "Comparing");
  const columns = [
    ["Follower", stage],
    ["Progress", bar, "extra"],
    ["Keys", ({ keys_done, keys_total }) => `${whole(keys_done)} of ${whole(keys_total)}`, "number"],
    ["Keys/s", ({ keys_per_second }) => whole(keys_per_second), "number extra"],
    ["Time left", ({ seconds_left }) => `${whole(seconds_left)} s`, "number"],
    ["Lag", ({ lag_ms }) => `${whole(lag_ms)} ms`, "number"],
    ["Keys behind", ({ keys_behind }) => whole(keys_behind), "number extra"],
  ];
  fill("follower", table(columns, follower ? [follower] : [], ({ kind }) => kind, "No follower is running."));
  const refusals = [
    ["Refused after a switch", ([command]) => command.toUpperCase()],
    ["Error", ([, error]) => element("span", "quiet", error), "below"],
  ];
  fill("would-refuse", table(refusals, Object.entries(crossSlot.would_refuse), ([command]) => command, ""));
}

function slotMap({ topology, shards, dead }) {
  const path = (ranges, name, attributes) => {
    const [made, title] = ["path", "title"].map((tag) => document.createElementNS(SVG, tag));
    const d = ranges.map(([first, last]) => `M${first} 0H${last + 1}V1H${first}Z`).join("");
    for (const pair of Object.entries({ d, ...attributes })) made.setAttribute(...pair);
    title.append(name);
    made.append(title);
    return keyed(name, made);
  };
  const live = shards.filter((shard) => !shard.down);
  const paths = live.map(({ slots, colour, address }) => path(slots, address, { fill: colour }));
  const lost = topology.nodes.length > 0 ? gapsIn(live.flatMap((shard) => shard.slots)) : [];
  if (lost.length > 0) paths.push(path(lost, "Lost slots", { class: "lost" }));
  fill("slot-map", ...paths);

  const down = topology.nodes.filter((node) => node.down).length;
  const replicas = topology.nodes.length - down - live.length;
  const ranges = lost.map(([first, last]) => (first === last ? first : `${first}–${last}`));
  const listed = ranges.slice(0, 3).join(", ") + (ranges.length > 3 ? ", …" : "");
  const loss = `, ${counted(topology.slots_lost, "slot")} lost (${listed})`;
  fill(
    "cluster-size",
    `${counted(live.length, "master")}, ${counted(replicas, "replica")}`,
    element("span", "warn", down > 0 ? `, ${counted(down, "node")} down` : ""),
    element("span", "bad", lost.length > 0 ? loss : ""),
  );
  const label = (node) => keyed(node.id, element("span", "node", node.address, condition(node)));
  fill("dead-nodes", ...dead.map(label));
}

function gapsIn(ranges) {
  const gaps = [];
  let next = 0;
  for (const [first, last] of [...ranges.toSorted(([a], [b]) => a - b), [16384, 16384]]) {
    if (first > next) gaps.push([next, first - 1]);
    next = last + 1;
  }
  return gaps;
}

function shardTable({ shards, scrape }) {
  const rateOf = ({ address }) => scrape.rate("node_requests_total", { node: address });
  const load = (shard) => [shard, ...shard.replicas].reduce((sum, node) => sum + rateOf(node), 0);
  const busiest = Math.max(...shards.map(load));
  const bar = (shard) => {
    const filled = element("div");
    filled.style.width = `${(100 * load(shard)) / busiest || 0}%`;
    filled.style.background = shard.colour;
    return element("div", "track", filled);
  };
  const master = (shard) => element("span", "", masterLabel(shard.address, shards), condition(shard));
  const latency = ({ address }) => milliseconds(scrape.latency("node_", { node: address }));
  const memory = ({ health }) => {
    const share = (100 * health?.memory_bytes) / (health?.memory_limit_bytes ?? NaN);
    return bytes(health?.memory_bytes) + (Number.isFinite(share) ? `, ${whole(share)}%` : "");
  };
  const replica = (node) => element("span", "node", node.address, condition(node));
  const columns = [
    ["Master", master],
    ["Slots", (shard) => whole(shard.slotCount), "number extra"],
    ["Requests/s", (shard) => whole(load(shard)), "number"],
    ["Load from this proxy", bar, "extra"],
    ["Latency", latency, "number"],
    ["Node ops/s", ({ health }) => whole(health?.operations_per_second), "number extra"],
    ["Keys", ({ health }) => whole(health?.keys), "number extra"],
    ["Memory", memory, "number extra"],
    ["Replicas", ({ replicas }) => element("div", "nodes", ...replicas.map(replica)), "extra"],
  ];
  fill("shards", table(columns, shards, ({ id }) => id, "The cluster has not been reached yet."));
}

function hotKeyTables({ hotKeys, shards, fleet }) {
  const { mode, threshold, fleet_threshold, keys, large_replies } = hotKeys;
  const limits = `${whole(threshold)} requests per second here, or ${whole(fleet_threshold)} in the fleet`;
  fill("hot-key-mode", `mode ${mode}, hot from ${limits}`);
  const rates = (field) => (key) => {
    const all = fleet.size > 1 ? `fleet ${whole(key[`fleet_${field}`])}` : "";
    return element("div", "", whole(key[field]), element("small", "total", all));
  };
  const label = (address) => masterLabel(address, shards);
  const relief = ({ action, copies, reason }) => {
    if (action === "copies") return element("div", "nodes", ...copies.map(label));
    return action === "cache" ? "Cached in the proxy" : element("span", "quiet", reason ?? "");
  };
  const place = [
    ["Database", ({ db }) => db, "number extra"],
    ["Slot", ({ slot }) => slot, "number extra"],
    ["Master", ({ master }) => label(master), "extra"],
  ];
  const name = (key) => element("code", "", key.name);
  const identity = ({ db, slot, name }) => `${db} ${slot} ${name}`;
  const hot = [
    ["Key", name],
    ["Reads/s", rates("reads_per_second"), "number"],
    ["Writes/s", rates("writes_per_second"), "number"],
    ...place,
    ["Copies", relief, "below"],
  ];
  const ifNone = mode === "off" ? "Detection is off." : "No key is hot.";
  fill("hot-keys", table(hot, keys, identity, ifNone));
  const large = [
    ["Key with large replies", name],
    ["Size", (key) => bytes(key.bytes), "number"],
    ["Replies", ({ count }) => whole(count), "number"],
    ...place,
  ];
  fill("large-replies", table(large, large_replies, identity, ""));
}

function crossSlotTable({ crossSlot, scrape }) {
  const outcomes = [
    ["cross_slot_refusals_total", crossSlot.refused, "bad", "Refused"],
    ["cross_slot_emulations_total", crossSlot.emulated, "", "Emulated"],
  ];
  const used = outcomes.flatMap(([name, examples, kind, outcome]) =>
    (scrape.samples(name).toSorted((left, right) => right.value - left.value)).map((sample) => {
      return { ...sample, ...examples[sample.labels.command], name, kind, outcome };
    }),
  );
  const command = ({ labels, kind, outcome }) =>
    element("span", "node", `${labels.command.toUpperCase()} `, element("span", kind || "quiet", outcome));
  const example = ({ keys = [], advice = "" }) => {
    const names = element("div", "nodes", ...keys.map((key) => element("code", "", key)));
    return element("div", "", names, element("span", "quiet", advice));
  };
  const columns = [
    ["Command", command],
    ["Per second", ({ name, labels }) => whole(scrape.rate(name, labels)), "number"],
    ["Total", ({ value }) => whole(value), "number"],
    ["Recent keys, and advice", example, "below"],
  ];
  const identity = ({ name, labels }) => `${name} ${labels.command}`;
  fill("cross-slot", table(columns, used, identity, "No command has been emulated or refused."));
}

function atomicTable({ scrape, crossSlot }) {
  const rows = [
    ["Transactions that locked their slots", "transactions"],
    ["Waits for a lock", "waits"],
    ["Runs that were repeated", "reruns"],
    ["Transactions taken over from another proxy", "rescues"],
    ["Scripts that a group would make much faster", "slow_scripts"],
  ].map(([label, name]) => ({ label, name: `atomic_${name}_total` }));
  const isUsed = scrape.sum("atomic_in_force") + scrape.sum(rows[0].name) > 0;
  document.getElementById("atomic-keys").hidden = !isUsed;
  const advice = ({ name }) => (name === rows.at(-1).name && crossSlot.slow_script) || "";
  const columns = [
    ["What", ({ label }) => label],
    ["Per second", ({ name }) => whole(scrape.rate(name)), "number"],
    ["Total", ({ name }) => whole(scrape.sum(name)), "number"],
    ["Advice", (row) => element("span", "quiet", advice(row)), "below"],
  ];
  fill("atomic", table(columns, rows, ({ name }) => name, ""));
}

function fleetTable({ fleet: { size, members, older_proxies } }) {
  const versions = [...Map.groupBy(members, ({ version }) => version)].sort();
  const counts = versions.map(([version, { length }]) => `${whole(length)} on ${version}`);
  const parts = [counted(size, "proxy", "proxies"), ...(versions.length > 1 ? counts : [])];
  if (size > members.length) parts.push(`${whole(members.length)} listed`);
  if (older_proxies.length > 0) parts.push("and older ones");
  fill("fleet-size", parts.join(", "));

  const older = older_proxies.map((group) => ({ ...group, host: "Older proxies", id: "" }));
  const rank = ({ agrees, is_self, id }) => (agrees ? (is_self || !id ? 1 : 2) : 0);
  const byName = (left, right) => left.host.localeCompare(right.host, "en", { numeric: true });
  const rows = [...members, ...older].sort((a, b) => rank(a) - rank(b) || byName(a, b));
  const host = ({ host, is_self }) =>
    element("span", "", host, element("span", "quiet", is_self ? " (this one)" : ""));
  const layout = ({ agrees, layout }) =>
    element("span", agrees ? "quiet" : "bad", agrees ? "same" : `differs: ${layout}`);
  const columns = [
    ["Host", host],
    ["Id", ({ id }) => element("code", "quiet", id), "extra"],
    ["Version", ({ version }) => version ?? "unknown"],
    ["Pins and databases", layout],
  ];
  fill("fleet", table(columns, rows, ({ id, layout }) => id || layout, "No proxy is known yet."));
}

function eventTable({ topology: { events } }) {
  const columns = [
    ["Time (UTC)", ({ time }) => element("time", "quiet", time.slice(0, 19).replace("T", " "))],
    ["Event", ({ text }) => text, "below"],
  ];
  const identity = ({ time, text }) => `${time} ${text}`;
  fill("events", table(columns, events.toReversed(), identity, "Nothing has happened yet."));
}

// Says what is wrong. A cause is [level, text]: "bad" if requests fail or wait because of it, and
// "warn" if they may.

import { counted, whole } from "./draw.js";
import { RECENT_SECONDS } from "./scrape.js";

const LATELY = `in the last ${RECENT_SECONDS} s`;
const MOST_NAMED = 4;
// Shares of maxmemory. A full node hovers just under its limit.
const NEARLY_FULL = 0.9;
const FULL = 0.98;

// The worst come first.
export function causesOf(status) {
  const causes = [...ofCluster(status), ...ofNodes(status), ...ofProxy(status), ...ofFleet(status)];
  return ["bad", "warn"].flatMap((level) => causes.filter((cause) => cause[0] === level));
}

function* ofCluster({ topology, shards }) {
  if (topology.problem) yield ["bad", sentence(topology.problem)];
  const lost = shards.filter((shard) => shard.down);
  for (const { address, slotCount, failed, problem } of lost.slice(0, MOST_NAMED)) {
    const what = failed ? "has failed" : `does not answer${problem ? ` (${problem})` : ""}`;
    yield ["bad", `Master ${address} ${what}, so nothing serves its ${counted(slotCount, "slot")}.`];
  }
}

function* ofNodes({ topology, shards, dead }) {
  const owners = shards.filter((shard) => !shard.down && shard.slotCount > 0);
  const use = ({ health }) => health?.memory_bytes / (health?.memory_limit_bytes ?? NaN);
  const full = owners.filter((shard) => use(shard) >= FULL);
  const nearlyFull = owners.filter((shard) => use(shard) >= NEARLY_FULL && use(shard) < FULL);
  const isCutOff = (node) => !node.down && node.health?.replication_link_up === false;
  const isAlone = (shard) => shard.working_replicas === 0;
  const refusing = topology.nodes.filter((node) => !node.down && node.problem);
  const kinds = [
    ["bad", "At maxmemory and refusing writes", full.filter(({ health }) => !health.evicts)],
    ["warn", "At maxmemory and evicting keys", full.filter(({ health }) => health.evicts)],
    ["warn", `Over ${NEARLY_FULL * 100}% of maxmemory`, nearlyFull],
    ["warn", `Refusing new connections (${refusing[0]?.problem})`, refusing],
    ["warn", "No replica to take over from", owners.filter(isAlone)],
    ["warn", "Not in sync with its master", topology.nodes.filter(isCutOff)],
    ["warn", "Down until restarted or forgotten", dead],
  ];
  for (const [level, text, nodes] of kinds) {
    if (nodes.length > 0) yield [level, `${text}: ${some(nodes.map((node) => node.address))}.`];
  }
}

function* ofProxy({ topology, scrape }) {
  if (scrape.sum("ready") === 0 && topology.up) yield ["warn", "The proxy is shutting down."];
  const limit = scrape.sum("client_limit");
  const refused = (reason) => scrape.recently("connections_refused_total", { reason }) > 0;
  if (scrape.sum("client_connections") >= limit) {
    yield ["bad", `New clients are refused: clients.max is ${whole(limit)}.`];
  } else if (refused("max_clients")) {
    yield ["warn", `Clients were refused ${LATELY}: clients.max is ${whole(limit)}.`];
  }
  if (refused("descriptors")) yield ["bad", `Clients were refused ${LATELY}: no file descriptors.`];
  for (const { labels } of scrape.samples("request_failures_total")) {
    const count = scrape.recently("request_failures_total", labels);
    if (count > 0) yield ["bad", `${counted(count, "request")} failed ${LATELY}: ${labels.reason}.`];
  }
  // A redirect holds a request for a moment, which is no news.
  if (scrape.sum("held_requests") > 0 && scrape.earlier?.sum("held_requests") > 0) {
    yield ["warn", "Requests are held until their slots are served again."];
  }
}

function* ofFleet({ fleet, topology }) {
  const disagrees = ({ agrees }) => !agrees;
  const names = fleet.members.filter(disagrees).map(({ host, id }) => host || id);
  if (fleet.older_proxies.some(disagrees)) names.unshift("older proxies");
  if (names.length > 0) {
    yield ["bad", `Other pins or databases, and so other keys, are in use on: ${some(names)}.`];
  }
  const { problem, keys_left_out } = fleet.follower ?? {};
  if (problem) yield ["warn", sentence(`The follower is waiting: ${problem}`)];
  if (keys_left_out > 0) yield ["warn", `The follower cannot copy ${counted(keys_left_out, "key")}.`];
  // A cluster that is down is cause enough.
  if (fleet.problem && topology.up) yield ["warn", sentence(fleet.problem)];
}

function some(names) {
  const rest = names.length - MOST_NAMED;
  return names.slice(0, MOST_NAMED).join(", ") + (rest > 0 ? ` and ${rest} more` : "");
}

function sentence(text) {
  return `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;
}

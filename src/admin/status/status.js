// Reads the proxy's status again and again, and says how far it can be trusted.

import { causesOf } from "./causes.js";
import { element, fill, keyed, whole } from "./draw.js";
import { Scrape } from "./scrape.js";
import { showSections } from "./sections.js";

const PERIOD_MS = 2000;
const DEADLINE_MS = 10000;
// Two refreshes, and the time that the proxy may wait for the nodes.
const STALE_MS = 2 * PERIOD_MS + 500;

// The number of each shard's colour, by the ids of its nodes.
const colourNumbers = new Map();
// When the page last had news or was opened, and why its last attempt failed.
let updated = Date.now();
let failure;

// A shard keeps its colour through reshards and failovers.
function colour(shards) {
  const used = new Set();
  const known = (shard) => colourNumbers.has(shard.id);
  for (const shard of [...shards.filter(known), ...shards.filter((shard) => !known(shard))]) {
    let number = colourNumbers.get(shard.id) ?? 0;
    while (used.has(number)) number++;
    used.add(number);
    for (const { id } of [shard, ...shard.replicas]) colourNumbers.set(id, number);
    // The golden ratio keeps hues apart however many there are. Red is left for what is lost.
    const hue = 75 + ((0.7 + number * 0.618) % 1) * 260;
    shard.colour = shard.down ? "var(--lost)" : `oklch(${0.7 - (number % 2) * 0.08} 0.13 ${hue})`;
  }
}

// A master that is down stays a shard for as long as it has slots. After that it is only dead.
function shardsOf(topology) {
  const byAddress = (left, right) => left.address.localeCompare(right.address, "en", { numeric: true });
  const nodes = topology.nodes.toSorted(byAddress);
  const isDead = (node) => node.down && node.slots.length === 0;
  const alive = nodes.filter((node) => !isDead(node));
  const shards = alive
    .filter((node) => node.role === "master")
    .map((master) => ({
      ...master,
      slotCount: master.slots.reduce((sum, [first, last]) => sum + last - first + 1, 0),
      replicas: alive.filter((node) => node.master_id === master.id),
    }));
  colour(shards);
  return { shards, dead: nodes.filter(isDead) };
}

function showState(level, word, causes) {
  document.title = level === "good" ? "slotmux status" : `${word}: slotmux status`;
  fill("state", element("span", `badge ${level}`, word));
  fill("causes", ...causes.map(([level, text]) => keyed(text, element("li", level, text))));
  document.querySelector("main").classList.toggle("stale", word === "Stale");
}

function showIfStale() {
  const age = Date.now() - updated;
  if (age < STALE_MS && !failure) return;
  const text = `No news from the proxy for ${whole(age / 1000)} s: ${failure ?? "it does not answer"}.`;
  showState("bad", "Stale", [["bad", text]]);
}

async function read(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(DEADLINE_MS) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.text();
}

async function refresh(earlier) {
  const began = performance.now();
  let scrape;
  try {
    const paths = ["metrics", "topology", "hotkeys", "crossslot", "fleet"];
    const [metrics, ...pages] = await Promise.all(paths.map(read));
    const [topology, hotKeys, crossSlot, fleet] = pages.map((page) => JSON.parse(page));
    scrape = new Scrape(metrics, earlier);
    const status = { scrape, topology, hotKeys, crossSlot, fleet, ...shardsOf(topology) };
    showSections(status);
    const causes = causesOf(status);
    const level = causes[0]?.[0] ?? "good";
    showState(level, { good: "Serving", warn: "Needs attention", bad: "Failing" }[level], causes);
    [updated, failure] = [Date.now(), undefined];
  } catch (error) {
    [scrape, failure] = [undefined, error.name === "TimeoutError" ? undefined : error.message];
    showIfStale();
  }
  // Rates need a second scrape, so that one comes early.
  const rest = scrape && !earlier ? 0 : began + PERIOD_MS - performance.now();
  setTimeout(refresh, Math.max(rest, PERIOD_MS / 4), scrape);
}

refresh();
setInterval(showIfStale, PERIOD_MS / 8);

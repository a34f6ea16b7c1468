// Draws the status page from /topology, /hotkeys and /metrics. Key names are clients' text, so
// everything enters the page as a text node, never as markup.

const PERIOD_MS = 2000;
const DEADLINE_MS = 10000;
const SVG = "http://www.w3.org/2000/svg";
const UNKNOWN = "–";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function fill(id, ...children) {
  document.getElementById(id).replaceChildren(...children);
}

// A column is [title, cell of a row, class].
function table(columns, rows, ifEmpty) {
  if (rows.length === 0) return element("p", "quiet", ifEmpty);
  const titles = columns.map(([title, , kind]) => element("th", kind, title));
  const cells = (row) => columns.map(([, cell, kind]) => element("td", kind, cell(row)));
  const lines = rows.map((row) => element("tr", "", ...cells(row)));
  const head = element("thead", "", element("tr", "", ...titles));
  return element("table", "", head, element("tbody", "", ...lines));
}

function whole(value) {
  return Number.isFinite(value) ? Math.round(value).toLocaleString("en") : UNKNOWN;
}

function counted(count, noun) {
  return `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
}

function bytes(value) {
  if (!Number.isFinite(value)) return UNKNOWN;
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(value || 1) / 10), units.length - 1);
  return `${(value / 1024 ** power).toFixed(power && 1)} ${units[power]}`;
}

function milliseconds(seconds) {
  return Number.isFinite(seconds) ? `${(seconds * 1000).toFixed(2)} ms` : UNKNOWN;
}

// One scrape of /metrics, which has rates if there was an earlier one.
class Scrape {
  constructor(text, earlier) {
    this.time = performance.now();
    this.earlier = earlier;
    if (earlier) earlier.earlier = undefined;
    const samples = [...text.matchAll(/^slotmux_(\w+)(\{.*\})? (\S+)$/gm)];
    this.series = Map.groupBy(samples, ([, name]) => name);
  }

  samples(name) {
    return (this.series.get(name) ?? []).map(([, , labels = "", value]) => {
      const pairs = [...labels.matchAll(/(\w+)="([^"]*)"/g)].map((pair) => pair.slice(1));
      return { labels: Object.fromEntries(pairs), value: Number(value) };
    });
  }

  sum(name, wanted = {}) {
    const matches = ({ labels }) => Object.keys(wanted).every((key) => labels[key] === wanted[key]);
    return this.samples(name).filter(matches).reduce((sum, { value }) => sum + value, 0);
  }

  rate(name, wanted) {
    if (!this.earlier) return NaN;
    const increase = this.sum(name, wanted) - this.earlier.sum(name, wanted);
    return increase < 0 ? NaN : (increase * 1000) / (this.time - this.earlier.time);
  }

  latency(prefix, wanted) {
    const rate = (part) => this.rate(`${prefix}request_duration_seconds_${part}`, wanted);
    return rate("sum") / rate("count");
  }
}

// The masters in slot order. The golden angle keeps neighbours' hues apart however many there are.
function shardsOf({ nodes }) {
  const firstSlot = (node) => node.slots[0]?.[0] ?? 16384;
  const masters = nodes.filter((node) => node.role === "master");
  return masters
    .sort((left, right) => firstSlot(left) - firstSlot(right))
    .map((master, index) => ({
      ...master,
      colour: `oklch(0.68 0.14 ${258 + index * 137.5})`,
      replicas: nodes.filter((node) => node.master_id === master.id),
    }));
}

function masterLabel(address, shards) {
  const swatch = element("span", "swatch");
  swatch.style.background = shards.find((shard) => shard.address === address)?.colour ?? "";
  return element("span", "node", swatch, address ?? UNKNOWN);
}

function condition({ failed, answers, health }) {
  if (failed) return element("span", "bad", " failed");
  if (answers === false) return element("span", "bad", " silent");
  if (health?.replication_link_up === false) return element("span", "bad", " not in sync");
  const lag = health?.replication_lag_bytes;
  return Number.isFinite(lag) ? element("span", "quiet", ` lag ${bytes(lag)}`) : "";
}

function showState(isGood, text) {
  fill("state", element("span", `badge ${isGood ? "good" : "bad"}`, text));
}

function showSummary(topology, scrape) {
  fill("version", scrape.samples("build_info")[0]?.labels.version ?? "");
  const isReady = scrape.sum("ready") === 1;
  showState(isReady && topology.up, topology.problem ?? (isReady ? "Serving" : "Shutting down"));
  const figures = [
    ["Requests per second", whole(scrape.rate("requests_total"))],
    ["Errors per second", whole(scrape.rate("errors_total"))],
    ["Mean latency", milliseconds(scrape.latency(""))],
    ["Clients", whole(scrape.sum("client_connections"))],
    ["Redirects absorbed", whole(scrape.sum("redirects_total"))],
    ["Requests held", whole(scrape.sum("held_requests"))],
  ];
  const tile = ([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value));
  fill("summary", ...figures.map(tile));
}

function showSlotMap(topology, shards) {
  const paths = shards.map(({ slots, colour, address }) => {
    const [path, title] = ["path", "title"].map((tag) => document.createElementNS(SVG, tag));
    const boxes = slots.map(([first, last]) => `M${first} 0H${last + 1}V1H${first}Z`);
    path.setAttribute("d", boxes.join(""));
    path.setAttribute("fill", colour);
    title.append(address);
    path.append(title);
    return path;
  });
  fill("slot-map", ...paths);
  const size = [
    counted(shards.length, "master"),
    counted(topology.nodes.length - shards.length, "replica"),
    `${counted(topology.slots_assigned, "slot")} assigned`,
  ];
  fill("cluster-size", size.join(", "));
}

function showShards(shards, scrape) {
  const rateOf = ({ address }) => scrape.rate("node_requests_total", { node: address });
  const load = (shard) => [shard, ...shard.replicas].reduce((sum, node) => sum + rateOf(node), 0);
  const busiest = Math.max(...shards.map(load));
  const bar = (shard) => {
    const filled = element("div");
    filled.style.width = `${(100 * load(shard)) / busiest || 0}%`;
    filled.style.background = shard.colour;
    return element("div", "track", filled);
  };
  const master = (shard) =>
    element("span", "node", masterLabel(shard.address, shards), condition(shard));
  const replica = (node) => element("span", "node", node.address, condition(node));
  const slotCount = ({ slots }) => slots.reduce((sum, [first, last]) => sum + last - first + 1, 0);
  const columns = [
    ["Master", master],
    ["Slots", (shard) => whole(slotCount(shard)), "number"],
    ["Requests/s", (shard) => whole(load(shard)), "number"],
    ["Load from this proxy", bar],
    ["Latency", ({ address }) => milliseconds(scrape.latency("node_", { node: address })), "number"],
    ["Node ops/s", ({ health }) => whole(health?.operations_per_second), "number"],
    ["Keys", ({ health }) => whole(health?.keys), "number"],
    ["Memory", ({ health }) => bytes(health?.memory_bytes), "number"],
    ["Replicas", ({ replicas }) => element("div", "nodes", ...replicas.map(replica))],
  ];
  fill("shards", table(columns, shards, "The cluster has not been reached yet."));
}

function showHotKeys({ mode, threshold, keys, large_replies }, shards) {
  fill("hot-key-mode", `mode ${mode}, hot from ${whole(threshold)} reads per second`);
  const label = (address) => masterLabel(address, shards);
  const relief = ({ action, copies, reason }) => {
    if (action === "copies") return element("div", "nodes", ...copies.map(label));
    return action === "cache" ? "Cached in the proxy" : element("span", "quiet", reason ?? "");
  };
  const place = [
    ["Database", ({ db }) => db, "number"],
    ["Slot", ({ slot }) => slot, "number"],
    ["Master", ({ master }) => label(master)],
  ];
  const name = ({ key }) => element("code", "", key);
  const hot = [
    ["Key", name],
    ...place,
    ["Reads/s", (key) => whole(key.reads_per_second), "number"],
    ["Writes/s", (key) => whole(key.writes_per_second), "number"],
    ["Copies", relief],
  ];
  fill("hot-keys", table(hot, keys, mode === "off" ? "Detection is off." : "No key is hot."));
  const large = [
    ["Key with large replies", name],
    ...place,
    ["Size", (key) => bytes(key.bytes), "number"],
    ["Replies", ({ count }) => whole(count), "number"],
  ];
  fill("large-replies", table(large, large_replies, ""));
}

function showCrossSlot(scrape) {
  const outcomes = [
    ["cross_slot_emulations_total", "", "Emulated in steps"],
    ["cross_slot_refusals_total", "bad", "Refused; the log suggests a pin"],
  ];
  const used = outcomes.flatMap(([name, kind, outcome]) =>
    scrape.samples(name).map((sample) => ({ ...sample, name, kind, outcome })),
  );
  const columns = [
    ["Command", ({ labels }) => element("code", "", labels.command.toUpperCase())],
    ["Outcome", ({ kind, outcome }) => element("span", kind, outcome)],
    ["Per second", ({ name, labels }) => whole(scrape.rate(name, labels)), "number"],
    ["Total", ({ value }) => whole(value), "number"],
  ];
  used.sort((left, right) => right.value - left.value);
  fill("cross-slot", table(columns, used, "No command has been emulated or refused."));
}

function showEvents({ events }) {
  const columns = [
    ["Time (UTC)", ({ time }) => element("time", "quiet", time.slice(0, 19).replace("T", " "))],
    ["Event", ({ text }) => text],
  ];
  fill("events", table(columns, events.toReversed(), "Nothing has happened yet."));
}

async function read(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(DEADLINE_MS) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.text();
}

async function refresh(earlier) {
  let scrape;
  try {
    const pages = await Promise.all(["topology", "hotkeys", "metrics"].map(read));
    const [topology, hotKeys] = pages.slice(0, 2).map((page) => JSON.parse(page));
    const shards = shardsOf(topology);
    scrape = new Scrape(pages[2], earlier);
    showSummary(topology, scrape);
    showSlotMap(topology, shards);
    showShards(shards, scrape);
    showHotKeys(hotKeys, shards);
    showCrossSlot(scrape);
    showEvents(topology);
  } catch (error) {
    scrape = undefined;
    showState(false, `Cannot read the proxy's status: ${error.message}`);
  }
  document.querySelector("main").classList.toggle("stale", !scrape);
  // Rates need a second scrape, so that one comes early.
  setTimeout(refresh, scrape && !earlier ? PERIOD_MS / 4 : PERIOD_MS, scrape);
}

refresh();

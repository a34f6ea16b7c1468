// BullMQ with two worker processes: delays, retries, events, and then rounds of flows.

import assert from "node:assert/strict";
import { fork } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { FlowProducer, Queue, QueueEvents, Worker } from "bullmq";
import Redis from "ioredis";

const { hostname, port } = new URL(process.env.REDIS_URL);
const options = { connection: { host: hostname, port: Number(port) } };
const ledger = new Redis(process.env.REDIS_URL);
const PATIENCE = 60_000;

const processors = {
  async parts(job) {
    if (job.name === "flaky" && job.attemptsMade === 0) throw new Error("once");
    if (job.name === "part") await ledger.rpush("done", job.data);
    return job.data;
  },
  async totals(job) {
    return Object.values(await job.getChildrenValues()).reduce((sum, part) => sum + part, 0);
  },
};

async function work() {
  const workers = Object.entries(processors).map(([name, run]) => new Worker(name, run, options));
  for (const worker of workers) {
    worker.on("error", (error) => assert.fail(error));
  }
  await once(process, "disconnect");
  await Promise.all(workers.map((worker) => worker.close()));
}

async function produce() {
  const children = [0, 1].map(() => fork(process.argv[1], ["worker"]));
  const parts = new Queue("parts", options);
  const [partEvents, totalEvents] = ["parts", "totals"].map((it) => new QueueEvents(it, options));
  const flows = new FlowProducer(options);
  await Promise.all([partEvents.waitUntilReady(), totalEvents.waitUntilReady()]);
  // It finds its workers by their names in CLIENT LIST.
  while ((await parts.getWorkers()).length < 2) await sleep(20);

  const jobs = await parts.addBulk([
    { name: "delayed", data: 1, opts: { delay: 50 } },
    { name: "urgent", data: 2, opts: { priority: 1 } },
    { name: "flaky", data: 3, opts: { attempts: 2 } },
  ]);
  const results = jobs.map((job) => job.waitUntilFinished(partEvents, PATIENCE));
  assert.deepEqual(await Promise.all(results), [1, 2, 3]);

  const sent = [];
  do {
    const numbers = Array.from({ length: 10 }, (_, index) => sent.length + index);
    sent.push(...numbers);
    const { job } = await flows.add({
      name: "total",
      queueName: "totals",
      children: numbers.map((data) => ({ name: "part", queueName: "parts", data })),
    });
    const total = numbers.reduce((sum, number) => sum + number);
    assert.equal(await job.waitUntilFinished(totalEvents, PATIENCE), total);
    console.log("round done");
  } while (!existsSync("stop"));

  const done = (await ledger.lrange("done", 0, -1)).map(Number).sort((a, b) => a - b);
  assert.deepEqual(done, sent);
  assert.equal(await parts.getCompletedCount(), sent.length + jobs.length);
  for (const child of children) {
    child.disconnect();
    assert.deepEqual(await once(child, "exit"), [0, null]);
  }
  await parts.obliterate();
  assert.deepEqual(await ledger.keys("bull:parts:*"), []);
  await Promise.all([parts, partEvents, totalEvents, flows].map((it) => it.close()));
}

await (process.argv[2] === "worker" ? work() : produce());
await ledger.quit();

// BullMQ with thirty queues that have nothing to do with each other.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { Queue, QueueEvents, Worker } from "bullmq";

const url = new URL(process.env.REDIS_URL);
const options = { connection: { host: url.hostname, port: Number(url.port) } };

async function use(name) {
  const [queue, events] = [new Queue(name, options), new QueueEvents(name, options)];
  const worker = new Worker(name, async (job) => `${name} ${job.data}`, options);
  worker.on("error", (error) => assert.fail(error));
  await events.waitUntilReady();
  const jobs = await queue.addBulk([
    { name: "plain", data: 1 },
    { name: "delayed", data: 2, opts: { delay: 20 } },
    { name: "urgent", data: 3, opts: { priority: 1 } },
  ]);
  while ((await queue.getCompletedCount()) < jobs.length) await sleep(20);
  const results = await Promise.all(jobs.map((job) => job.waitUntilFinished(events)));
  assert.deepEqual(results, [1, 2, 3].map((number) => `${name} ${number}`));
  await Promise.all([worker, events, queue].map((it) => it.close()));
}

// Other names in each run, as settings must also serve the queues that were not seen.
const name = (number) => `${Math.random().toString(36).slice(2)}-${number}`;
await Promise.all(Array.from({ length: 30 }, (_, number) => use(name(number))));

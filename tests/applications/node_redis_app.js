// node-redis: transactions, scripts, scans, blocking pops and pub/sub.

import assert from "node:assert/strict";
import { createClient, WatchError } from "redis";

for (const database of [0, 1]) {
  const client = await createClient({ url: process.env.REDIS_URL, database }).connect();
  const other = await client.duplicate().connect();

  const transaction = client.multi().mSet({ a: "1", b: "2" }).incr("a").hSet("c", { x: "y" });
  assert.deepEqual(await transaction.exec(), ["OK", 2, 1]);
  assert.deepEqual(await client.mGet(["a", "b", "missing"]), ["2", "2", null]);
  assert.deepEqual({ ...(await client.hGetAll("c")) }, { x: "y" });

  await client.watch("a");
  await other.incr("a");
  await assert.rejects(client.multi().set("a", "0").exec(), WatchError);

  const digest = await client.scriptLoad("return redis.call('incr', KEYS[1])");
  const calls = ["a", "b"].map((key) => client.evalSha(digest, { keys: [key] }));
  assert.deepEqual(await Promise.all(calls), [4, 3]);

  const keys = [];
  for await (const batch of client.scanIterator()) keys.push(...batch);
  assert.deepEqual(keys.sort(), ["a", "b", "c"]);
  assert.equal(await client.del(keys), 3);

  const popped = other.blPop(["urgent", "jobs"], 60);
  await client.rPush("jobs", "job");
  assert.deepEqual({ ...(await popped) }, { key: "jobs", element: "job" });

  let deliver;
  const message = new Promise((resolve) => (deliver = resolve));
  await other.subscribe("news", deliver);
  assert.equal(await client.publish("news", "hello"), 1);
  assert.equal(await message, "hello");
  await other.unsubscribe();
  await Promise.all([client.close(), other.close()]);
}

// ioredis: transactions, pipelines, scripts, scans, blocking pops and pub/sub.

import assert from "node:assert/strict";
import { once } from "node:events";
import Redis from "ioredis";

for (const db of [0, 1]) {
  const client = new Redis(process.env.REDIS_URL, { db });
  const other = client.duplicate();
  const values = async (batch) => (await batch.exec()).map(([error, value]) => error ?? value);

  const transaction = client.multi().mset({ a: 1, b: 2 }).incr("a").sadd("c", "x");
  assert.deepEqual(await values(transaction), ["OK", 2, 1]);
  assert.deepEqual(await values(client.pipeline().mget("a", "b").del("b", "c")), [["2", "2"], 2]);

  await client.watch("a");
  await other.incr("a");
  assert.equal(await client.multi().set("a", 0).exec(), null);

  const lua = "return redis.call('incrby', KEYS[1], ARGV[1])";
  client.defineCommand("add", { numberOfKeys: 1, lua });
  assert.equal(await client.add("a", 10), 13);
  assert.deepEqual(await values(client.pipeline().add("b", 1).add("c", 2).get("c")), [1, 2, "2"]);
  assert.deepEqual((await client.scanStream().toArray()).flat().sort(), ["a", "b", "c"]);

  const popped = other.brpop("urgent", "jobs", 60);
  await client.lpush("jobs", "job");
  assert.deepEqual(await popped, ["jobs", "job"]);

  await other.psubscribe("news.*");
  const message = once(other, "pmessage");
  assert.equal(await client.publish("news.today", "hello"), 1);
  assert.deepEqual(await message, ["news.*", "news.today", "hello"]);
  await other.punsubscribe();
  await Promise.all([client.quit(), other.quit()]);
}

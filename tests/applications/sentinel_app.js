// ioredis finds its server through a Sentinel, for which it has no password.

import assert from "node:assert/strict";
import Redis from "ioredis";

const { hostname: host, port, password } = new URL(process.env.REDIS_URL);
const client = new Redis({ sentinels: [{ host, port: Number(port) }], name: "main", password });
client.on("error", (error) => assert.fail(error));
assert.equal(await client.set("found", "yes"), "OK");
assert.equal(await client.get("found"), "yes");
client.disconnect();

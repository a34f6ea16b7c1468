// Socket.IO: five servers behind two proxies. Its adapter asks PUBSUB NUMSUB how many answers to
// wait for, so a count that is too low loses some, and one that is too high times out.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { createAdapter, createShardedAdapter } from "@socket.io/redis-adapter";
import { createClient } from "redis";
import { Server } from "socket.io";
import { io as connect } from "socket.io-client";

const urls = process.env.REDIS_URL.split(" ");
const numbers = [0, 1, 2, 3, 4];
const PATIENCE = 60_000;

async function start(number, adapt) {
  const publisher = await createClient({ url: urls[number % 2] }).connect();
  const subscriber = await publisher.duplicate().connect();
  const http = createServer().listen(0, "127.0.0.1");
  await once(http, "listening");
  const server = new Server(http, { adapter: adapt(publisher, subscriber) });
  server.on("connection", (socket) => (socket.data.number = number));
  const browser = connect(`http://127.0.0.1:${http.address().port}`, { transports: ["websocket"] });
  browser.on("who", (answer) => answer(number));
  await new Promise((resolve) => browser.on("connect", resolve));
  // Its reply follows the confirmations of the adapter's subscriptions.
  await subscriber.ping();
  const stop = async () => {
    browser.close();
    await server.close();
    await Promise.all([publisher.close(), subscriber.close()]);
  };
  return { server, stop };
}

const adapters = [
  (publisher, subscriber) => createAdapter(publisher, subscriber, { requestsTimeout: PATIENCE }),
  (publisher, subscriber) => createShardedAdapter(publisher, subscriber),
];
for (const adapt of adapters) {
  const nodes = await Promise.all(numbers.map((number) => start(number, adapt)));
  for (const { server } of nodes) {
    const sockets = await server.fetchSockets();
    assert.deepEqual(sockets.map((socket) => socket.data.number).sort(), numbers);
    assert.deepEqual((await server.timeout(PATIENCE).emitWithAck("who")).sort(), numbers);
  }
  await Promise.all(nodes.map((node) => node.stop()));
}
// The adapter leaves the timers of its acknowledgements running.
process.exit(0);

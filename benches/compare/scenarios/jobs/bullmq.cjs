// Adds jobs one by one while a worker at its default settings runs them, and prints their rate.

const { Queue, Worker } = require("bullmq");

const { hostname, port } = new URL(process.env.REDIS_URL);
const options = { connection: { host: hostname, port: Number(port) } };
const jobs = Number(process.argv[2]);

async function main() {
  const queue = new Queue("bench", options);
  const worker = new Worker("bench", async () => {}, options);

  async function run(count) {
    let left = count;
    const done = new Promise((resolve) => worker.on("completed", () => --left === 0 && resolve()));
    for (let number = 0; number < count; number++) await queue.add("job", number);
    await done;
  }

  await run(Math.ceil(jobs / 10));
  const began = performance.now();
  await run(jobs);
  console.log(`jobs a second: ${(1000 * jobs) / (performance.now() - began)}`);
  await worker.close();
  await queue.obliterate();
  await queue.close();
}

main();

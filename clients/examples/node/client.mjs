// node client.mjs SITE [ADDRESS]: fits y = 3a - 2b + 1 together with Python sites.
// It follows docs/protocol.md, for a model whose tensors are all float32.
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";
import { xxhash128, xxhash3 } from "hash-wasm";

const [site, address = "127.0.0.1:7040"] = process.argv.slice(2);
const proto = new URL("../../../protos/fedserve/v1/federation.proto", import.meta.url);
const api = grpc.loadPackageDefinition(loader.loadSync(fileURLToPath(proto), { longs: String }));
const server = new api.fedserve.v1.Federation(address, grpc.credentials.createInsecure(), {
  "grpc.max_reconnect_backoff_ms": 2000,
});

const { UNAVAILABLE, DEADLINE_EXCEEDED, DATA_LOSS, ABORTED, FAILED_PRECONDITION } = grpc.status;

async function retrying(attempt) {
  for (let pause = 50; ; pause = Math.min(2 * pause, 2000)) {
    try {
      return await attempt();
    } catch (error) {
      const [asked] = error.metadata?.get("retry-after-ms") ?? [];
      const passing = [UNAVAILABLE, DEADLINE_EXCEEDED, DATA_LOSS, ABORTED].includes(error.code);
      if (!asked && !passing) throw error;
      await sleep(Number(asked ?? pause));
    }
  }
}

const call = (name, request) => retrying(() => promisify(server[name]).call(server, request));
const run = await call("Describe", { caller: { clientId: `node-${site}` } });
const { caller, layoutHash } = run;
const config = JSON.parse(run.configJson);

async function download(hash) {
  const chunks = [];
  for await (const { chunk } of server.Download({ caller, hash })) chunks.push(chunk);
  const bytes = new Uint8Array(Buffer.concat(chunks));
  if ((await xxhash128(bytes)) !== hash) throw Object.assign(new Error(), { code: DATA_LOSS });
  return new Float32Array(bytes.buffer);
}

function tensorsOf(flat) {
  let end = 0;
  const size = (shape = []) => shape.reduce((product, length) => product * Number(length), 1);
  return Object.fromEntries(
    run.tensors.map(({ name, shape }) => [name, flat.subarray(end, (end += size(shape)))]),
  );
}

async function upload(assignment, payload) {
  const checksum = BigInt(`0x${await xxhash3(payload)}`).toString();
  const [numExamples, payloadBytes] = [points.length, payload.length];
  return new Promise((resolve, reject) => {
    const stream = server.Upload((error, receipt) => (error ? reject(error) : resolve(receipt)));
    stream.write({ header: { caller, assignment, layoutHash, numExamples, payloadBytes, checksum } });
    for (let at = 0; at < payload.length; at += 1 << 19) {
      stream.write({ chunk: payload.subarray(at, at + (1 << 19)) });
    }
    stream.end();
  });
}

const points = Array.from({ length: 100 }, (_, i) => [Math.sin(i + Number(site)), Math.cos(3 * i)]);

function train({ weight, bias }) {
  for (let step = 0; step < config.steps; step++) {
    const errors = points.map(([a, b]) => (weight[0] - 3) * a + (weight[1] + 2) * b + bias[0] - 1);
    points.forEach(([a, b], i) => {
      const move = (config.learning_rate * errors[i]) / points.length;
      weight[0] -= move * a;
      weight[1] -= move * b;
      bias[0] -= move;
    });
  }
}

let kept, unavailable;
for (;;) {
  const { assignment, finished } = await call("Poll", { caller });
  if (finished) {
    const { weight, bias } = tensorsOf(await retrying(() => download(finished.modelHash)));
    console.log("model", ...weight, ...bias);
    break;
  }
  if (!assignment) continue;
  const key = `${assignment.round} ${assignment.modelHash}`;
  try {
    if (kept?.key !== key) {
      const start = await retrying(() => download(assignment.modelHash));
      const trained = start.slice();
      train(tensorsOf(trained));
      kept = { key, payload: Buffer.from(trained.map((value, i) => value - start[i]).buffer) };
    }
    const receipt = await retrying(() => upload(assignment, kept.payload));
    if (!receipt.accepted) console.error(`round ${assignment.round}: ${receipt.reason}`);
  } catch (error) {
    if (error.code !== FAILED_PRECONDITION) throw error;
    if (unavailable === key) await call("Decline", { caller, round: assignment.round });
    unavailable = key;
  }
}
await call("Leave", { caller });
server.close();

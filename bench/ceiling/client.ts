// The ceiling's client: node client.js ADDRESS BODY_BYTES MESSAGES SINGLES. It prints its rates as JSON.
import { randomBytes } from "node:crypto";
import { Client, credentials } from "@grpc/grpc-js";
import type { Ceiling } from "./measure.js";
import { CEILING_SERVICE, raw, WINDOW_BYTES } from "./service.js";

const FRAME_BYTES = 128 * 1024;
const FRAMES_IN_FLIGHT = 16;

async function measure(client: Client, bodyBytes: number, messages: number, singles: number): Promise<Ceiling> {
  const perFrame = Math.max(1, Math.floor(FRAME_BYTES / bodyBytes));
  const bodies = Array.from({ length: perFrame }, () => randomBytes(bodyBytes));
  const frames = Math.ceil(messages / perFrame);
  const warmUpFrames = Math.ceil(frames / 5);
  await append(client, bodies, warmUpFrames, FRAMES_IN_FLIGHT);
  await read(client, warmUpFrames);
  const oneAtATime = await append(client, bodies.slice(0, 1), singles, 1);
  const send = perFrame * (await append(client, bodies, frames, FRAMES_IN_FLIGHT));
  return { send, read: perFrame * (await read(client, frames)), oneAtATime };
}

/** Frames a second. */
function append(client: Client, bodies: Buffer[], frames: number, inFlight: number): Promise<number> {
  return new Promise((resolve, reject) => {
    const call = client.makeBidiStreamRequest(CEILING_SERVICE.append.path, raw, raw);
    const startedMs = performance.now();
    let unsent = frames;
    let unconfirmed = frames;
    const writeOne = (): unknown => unsent-- > 0 && call.write(Buffer.concat(bodies));
    call.on("error", reject).on("data", () => {
      if (--unconfirmed > 0) return writeOne();
      resolve((frames * 1000) / (performance.now() - startedMs));
      return call.end();
    });
    for (let index = 0; index < inFlight; index++) writeOne();
  });
}

/** Frames a second. */
function read(client: Client, frames: number): Promise<number> {
  return new Promise((resolve, reject) => {
    const startedMs = performance.now();
    const call = client.makeServerStreamRequest(CEILING_SERVICE.read.path, raw, raw, Buffer.alloc(0));
    let received = 0;
    call.on("error", reject).on("data", () => received++);
    call.on("end", () => {
      if (received === frames) resolve((frames * 1000) / (performance.now() - startedMs));
      else reject(new Error(`The ceiling read ${received} of ${frames} frames.`));
    });
  });
}

const [address = "", bodyBytes, messages, singles] = process.argv.slice(2);
const client = new Client(address, credentials.createInsecure(), { "grpc-node.flow_control_window": WINDOW_BYTES });
console.log(JSON.stringify(await measure(client, Number(bodyBytes), Number(messages), Number(singles))));
client.close();

import { createHash } from "node:crypto";
import fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, vi } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { type Client, connect, type Gap, type Message } from "../../../src/client/index.js";
import type { Logger } from "../../../src/common/util/logger.js";

export const SEGMENT_BYTES = 64 * 1024;
export const body = (text: string, bytes = 3000) => text.padEnd(bytes);
export const places = (messages: readonly Message[]) =>
  messages.map((one) => `${one.queue}:${one.offset}:${one.text().trimEnd()}`).sort();

/** Returns a function that makes folders, which go when the file's tests end. */
export function useFolders() {
  const root = fs.mkdtempSync(join(tmpdir(), "gantry-disks-"));
  afterAll(() => fs.rmSync(root, { recursive: true, force: true }));
  return (copyOf?: string) => {
    const folder = fs.mkdtempSync(join(root, "data-"));
    if (copyOf) fs.cpSync(copyOf, folder, { recursive: true });
    return folder;
  };
}

export function recordingLogger(lines: string[]): Logger {
  const log = (fields: object, text: string) => void lines.push(`${text} ${JSON.stringify(fields)}`);
  return { debug: () => undefined, info: () => undefined, warn: log, error: log };
}

export async function withServer<Result>(
  data: string,
  use: (client: Client, logs: string[]) => Promise<Result>,
  shards?: number,
) {
  const logs: string[] = [];
  const server = await startServer({ data, shards, segmentBytes: SEGMENT_BYTES, logger: recordingLogger(logs) });
  const client = connect(server.address);
  try {
    return await use(client, logs);
  } finally {
    await client.close();
    await server.close();
  }
}

export async function readAll(client: Client, topic = "orders") {
  const messages: Message[] = [];
  const gaps: Gap[] = [];
  for await (const message of client.read({ topic, onGap: (gap) => gaps.push(gap) })) messages.push(message);
  return { messages, gaps };
}

export function filesIn(folder: string): string[] {
  const names = fs.readdirSync(folder, { recursive: true, encoding: "utf8" }).sort();
  return names.filter((name) => fs.statSync(join(folder, name)).isFile());
}

export function fingerprint(folder: string): string[] {
  return filesIn(folder).map(
    (name) =>
      `${name} ${createHash("sha1")
        .update(fs.readFileSync(join(folder, name)))
        .digest("hex")}`,
  );
}

export function flipBit(path: string, at: number): void {
  const bytes = fs.readFileSync(path);
  bytes[at] ^= 4;
  // In place, as a disk does it.
  fs.writeFileSync(path, bytes, { flag: "r+" });
}

/** Returns the file's name within `data`. */
export function damageText(data: string, text: string): string {
  const name = filesIn(data).find((one) => one.endsWith(".log") && fs.readFileSync(join(data, one)).includes(text))!;
  flipBit(join(data, name), fs.readFileSync(join(data, name)).indexOf(text));
  return name;
}

export const HARMS: Record<string, (path: string) => void> = {
  missing: (path) => fs.rmSync(path),
  empty: (path) => fs.truncateSync(path, 0),
  halved: (path) => fs.truncateSync(path, fs.statSync(path).size >> 1),
  "flipped at its start": (path) => flipBit(path, 9),
  "flipped in its middle": (path) => flipBit(path, fs.statSync(path).size >> 1),
};

/** Leaves removed, sealed and open segments, 60 messages in "orders", a timer, a half message and a group. */
export async function populate(client: Client, data: string): Promise<string[]> {
  const { admin } = client;
  const producer = client.producer();
  await admin.createTopic({ name: "orders", queues: 2 });
  await admin.createTopic({ name: "scrap", queues: 1 });
  await admin.createGroup({ topic: "orders", name: "billing" });
  await producer.send("orders", { body: "the timer", delayMs: 3_600_000 });
  await client
    .producer({ transactionGroup: "shop", checkTransaction: () => Promise.resolve("unknown") })
    .prepare("orders", { body: "the half" });
  for (let count = 0; count < 8; count++) await producer.send("scrap", { body: body("", 20_000) });
  await admin.deleteTopic("scrap");
  for (let index = 0; index < 60; index++)
    await producer.send("orders", { body: body(`order ${index}.`), lookupKeys: ["all"] });
  await vi.waitUntil(
    () => fs.readdirSync(data, { recursive: true, encoding: "utf8" }).some((name) => name.endsWith(".removed")),
    30_000,
  );
  return places((await readAll(client)).messages);
}

/** One file of each kind, and both ends of those that come in a series. */
export function samples(data: string): string[] {
  const kinds = new Map<string, string[]>();
  for (const name of filesIn(data)) {
    const kind = name.replace(/[\d-]{16,}/, "");
    kinds.set(kind, [...(kinds.get(kind) ?? []), name]);
  }
  return [...kinds.values()].flatMap((names) => [...new Set([names[0], names.at(-1)!])]);
}

import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { Edge } from "../../../gen/gantry/v1/message_pb.js";
import { type ServerOptions, startServer } from "../../../src/server/server.js";
import { queueOfKey } from "../../../src/common/model/messages/key-hash.js";
import { bytesOf, type PlainClient, plainClient } from "../../support/plain-client.js";

export const topic = "orders";
export const group = "billing";
export const LATEST = { place: { case: "edge", value: Edge.LATEST } } as const;
export const offsets = (queues: Record<number, bigint>) => ({ place: { case: "offsets", value: { queues } } }) as const;

export async function temporaryDirectory() {
  const path = await mkdtemp(join(tmpdir(), "gantry-test-"));
  onTestFinished(() => rm(path, { recursive: true, force: true }));
  return path;
}

export function connectTo(address: string) {
  const client = plainClient(address);
  onTestFinished(() => client.close());
  return { ...client, ...helpers(client) };
}

/** A server with two shards, and a plain client of it. A first topic has its even queues on shard 0. */
export async function start(options: ServerOptions = {}) {
  const server = await startServer({ shards: 2, segmentBytes: 1024 * 1024, ...options });
  onTestFinished(() => server.close());
  return { server, ...connectTo(server.address) };
}

function helpers({ producer, consumer, admin }: PlainClient) {
  return {
    /** `each` messages into each of the first `queues` queues, with bodies such as "3/0" for queue 3. */
    async fill(each = 1, queues = 8) {
      const messages = Array.from({ length: each * queues }, (_, index) => {
        const queue = index % queues;
        return { queue, body: bytesOf(`${queue}/${Math.floor(index / queues)}`) };
      });
      return (await producer.send({ topic, messages })).results;
    },
    async readAll(request = {}) {
      return (await consumer.read({ topic, ...request }).rest()).flatMap((response) => response.messages);
    },
    /** One count of the group's status, added up over its queues. */
    async count(field: "ready" | "inFlight" | "retrying" | "dead" | "skipped" | "missed", name = group) {
      const { status } = await admin.describeGroup({ topic, group: name });
      return status!.queues.reduce((sum, queue) => sum + Number(queue[field]), 0);
    },
  };
}

/** An order key that maps onto this queue of eight. */
export function keyFor(queue: number) {
  for (let index = 0; ; index++) if (queueOfKey(`key-${index}`, 8) === queue) return `key-${index}`;
}

export const leasesOf = (messages: { lease: string }[]) => messages.map((message) => message.lease);

export async function allPages<Page extends { nextPageToken: string }>(list: (pageToken: string) => Promise<Page>) {
  const pages = [await list("")];
  while (pages.at(-1)!.nextPageToken !== "") pages.push(await list(pages.at(-1)!.nextPageToken));
  return pages;
}

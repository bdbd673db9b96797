import { rm } from "node:fs/promises";
import { expect, onTestFinished } from "vitest";
import { type Server, type ServerOptions, startServer } from "../../src/server/server.js";
import { type Client, connect, type ConnectOptions, GantryError, type GroupName } from "../../src/client/index.js";
import { freePort, makeTemporaryDirectory } from "../support/gantry-process.js";
import { TcpProxy } from "../support/tcp-proxy.js";

export const quiet = { onError: () => undefined };

export function clientOf(address: string | string[], options?: ConnectOptions): Client {
  const client = connect(address, options);
  onTestFinished(() => client.close({ timeoutMs: 0 }));
  return client;
}

/** A real server on two shards that keeps its address and data across restarts, and a client. Both end with the test. */
export async function setUp(options: ServerOptions = {}) {
  const settings = {
    data: await makeTemporaryDirectory(),
    listen: `127.0.0.1:${await freePort()}`,
    shards: 2,
    ...options,
  };
  let server: Server = await startServer(settings);
  onTestFinished(async () => {
    await server.close();
    await rm(settings.data!, { recursive: true, force: true });
  });
  const { address } = server;
  const client = clientOf(address);
  return {
    address,
    client,
    url: server.url,
    admin: client.admin,
    producer: client.producer(),
    advanceClock: (ms: number) => server.advanceClock(ms),
    stop: () => server.close(),
    async restart() {
      await server.close();
      server = await startServer(settings);
    },
    /** Another client, whose connection can be tampered with. */
    async proxied(connectOptions?: ConnectOptions) {
      const proxy = await TcpProxy.start(address);
      onTestFinished(() => proxy.close());
      return { proxy, client: clientOf(proxy.address, connectOptions) };
    },
  };
}

export async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const list: T[] = [];
  for await (const item of items) list.push(item);
  return list;
}

export async function bodies(client: Client, topic: string): Promise<string[]> {
  return (await all(client.read({ topic }))).map((message) => message.text());
}

export function range(count: number): number[] {
  return Array.from({ length: count }, (_, index) => index);
}

export async function failure(promise: Promise<unknown>): Promise<GantryError> {
  const error = await promise.then(
    () => undefined,
    (caught: unknown) => caught,
  );
  expect(error).toBeInstanceOf(GantryError);
  return error as GantryError;
}

export function gate<T = void>() {
  let open!: (value: T) => void;
  const opened = new Promise<T>((resolve) => (open = resolve));
  return { open, opened };
}

/** A group's counts, summed over its queues. */
export async function backlog(client: Client, group: GroupName) {
  const { queues } = (await client.admin.describeGroup(group)).status;
  const sum = (field: "ready" | "inFlight" | "retrying" | "dead") =>
    queues.reduce((total, queue) => total + queue[field], 0);
  return { ready: sum("ready"), inFlight: sum("inFlight"), retrying: sum("retrying"), dead: sum("dead") };
}

export const SETTLED = { ready: 0, inFlight: 0, retrying: 0, dead: 0 };

/** Repeats from its seed. */
export function random(seed: number): () => number {
  let state = seed;
  return () => (state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}

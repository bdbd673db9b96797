import { once } from "node:events";
import http2 from "node:http2";
import { afterEach, describe, expect, it, vi } from "vitest";
import { Producer } from "../../../gen/gantry/v1/producer_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { parseAddress } from "../../../src/common/rpc/address.js";
import { openChannel } from "../../../src/common/rpc/client/channel.js";
import { Listener } from "../../../src/common/rpc/server/listener.js";
import { RpcServer } from "../../../src/common/rpc/server/rpc-server.js";
import { type Handlers, implement } from "../../../src/common/rpc/server/service.js";
import { CLIENT_WINDOW_BYTES, SERVER_WINDOW_BYTES } from "../../../src/common/rpc/transport.js";

const cleanups: (() => unknown)[] = [];
afterEach(async () => {
  for (const cleanup of cleanups.splice(0).reverse()) await cleanup();
});

function channelTo(address) {
  const channel = openChannel(address);
  cleanups.push(() => channel.close());
  return channel;
}

async function serve(handlers: Partial<Handlers<typeof Producer>>) {
  const listener = await Listener.bind("127.0.0.1:0");
  const server = new RpcServer(listener, [implement(Producer, handlers as Handlers<typeof Producer>)], silentLogger);
  cleanups.push(() => server.close());
  return { server, listener, channel: channelTo(listener.address) };
}

function collect<T>() {
  const messages: T[] = [];
  let end;
  const ended = new Promise<GantryError | undefined>((resolve) => (end = resolve));
  return { messages, ended, message: (message: T) => void messages.push(message), end };
}

const { cancelDelayed, checkTransactions, sendStream } = Producer.method;

describe("HTTP/2 windows", () => {
  it("are wide on the server, for a stream and for the connection", async () => {
    const { listener } = await serve({});
    const session = http2.connect(`http://${listener.address}`);
    cleanups.push(() => session.destroy());
    const [settings] = await once(session, "remoteSettings");
    expect(settings.initialWindowSize).toBe(SERVER_WINDOW_BYTES);
    await vi.waitFor(() => expect(session.state.remoteWindowSize).toBeGreaterThan(SERVER_WINDOW_BYTES));
  });

  it("are wide on the client", async () => {
    const server = http2.createServer().listen(0, "127.0.0.1");
    cleanups.push(() => server.close());
    await once(server, "listening");
    channelTo(`127.0.0.1:${(server.address() as { port: number }).port}`)
      .unary(cancelDelayed, {})
      .catch(() => undefined);
    const [stream] = await once(server, "stream");
    stream.on("error", () => undefined);
    expect(stream.session.remoteSettings.initialWindowSize).toBe(CLIENT_WINDOW_BYTES);
  });
});

describe("errors", () => {
  it("keep their code, texts and flags", async () => {
    const options = { hint: "Free space.", retryable: true, outcomeUnknown: true };
    const { channel } = await serve({
      cancelDelayed: () => Promise.reject(new GantryError("DISK_FULL", "Füll.", options)),
    });
    await expect(channel.unary(cancelDelayed, {})).rejects.toMatchObject({
      code: "DISK_FULL",
      reason: "Füll.",
      ...options,
    });
  });

  it("are cut short, also inside a character, and leave the connection working", async () => {
    const { channel } = await serve({
      cancelDelayed({ id }) {
        if (id) throw new GantryError("INVALID_ARGUMENT", id, { hint: id });
        return { cancelled: true };
      },
    });
    const error = await channel.unary(cancelDelayed, { id: "x" + "😀".repeat(100_000) }).catch((caught) => caught);
    expect(error.code).toBe("INVALID_ARGUMENT");
    expect(error.reason.length).toBeLessThan(1024);
    expect((await channel.unary(cancelDelayed, {})).cancelled).toBe(true);
  });

  it("name the reason why a request does not decode", async () => {
    const { channel } = await serve({ cancelDelayed: () => ({}) });
    await expect(channel.unaryRaw(cancelDelayed, Buffer.from([10, 9, 1]))).rejects.toMatchObject({
      code: "INVALID_ARGUMENT",
      message: expect.stringContaining("not valid protobuf"),
    });
  });

  it("say that a call to a closed port never left", async () => {
    const listener = await Listener.bind("127.0.0.1:0");
    listener.close();
    await expect(channelTo(listener.address).unary(cancelDelayed, {})).rejects.toMatchObject({
      code: "UNAVAILABLE",
      message: expect.stringMatching(new RegExp(`${listener.address}.*gantry serve`)),
      retryable: true,
      outcomeUnknown: false,
    });
  });

  it("say that the outcome is unknown when the connection goes, or time runs out, during a call", async () => {
    const { channel, listener } = await serve({
      cancelDelayed: ({ id }) => (id === "quick" ? {} : new Promise(() => id === "cut" && listener.close())),
    });
    await channel.unary(cancelDelayed, { id: "quick" });
    await expect(channel.unary(cancelDelayed, {}, { timeoutMs: 200 })).rejects.toMatchObject({
      code: "TIMEOUT",
      outcomeUnknown: true,
    });
    await expect(channel.unary(cancelDelayed, { id: "cut" })).rejects.toMatchObject({
      code: "UNAVAILABLE",
      outcomeUnknown: true,
    });
  });

  it("name a port in use, and the fix", async () => {
    const { listener } = await serve({});
    await expect(Listener.bind(listener.address)).rejects.toThrow(/the port is in use.*--listen/);
  });

  it.each(["", "7440", "host", "host:99999", "http://host:1", "::1:7440"])("refuse the address %j", (text) => {
    expect(() => parseAddress(text)).toThrow(/HOST:PORT/);
  });
});

describe("a token", () => {
  it("goes with calls, and one that cannot is refused without being shown", async () => {
    const { listener } = await serve({
      cancelDelayed: (_, call) => ({ cancelled: call.metadata.get("authorization")[0] === "Bearer s3cret" }),
    });
    const channel = openChannel(listener.address, { token: "s3cret" });
    cleanups.push(() => channel.close());
    expect((await channel.unary(cancelDelayed, {})).cancelled).toBe(true);
    expect(() => openChannel(listener.address, { token: "s3cret\n" })).toThrow(
      /^The token has a line break(?!.*s3cret)/,
    );
  });
});

describe("streams", () => {
  it("deliver every message before the error", async () => {
    const { channel } = await serve({
      checkTransactions(_, stream) {
        for (let checks = 0; checks < 100; checks++) stream.send({ transaction: { checks } });
        throw new GantryError("NOT_LEADER", "Moved.");
      },
    });
    const listener = collect();
    channel.serverStream(checkTransactions, {}, listener);
    expect((await listener.ended)?.code).toBe("NOT_LEADER");
    expect(listener.messages).toHaveLength(100);
  });

  it("carry requests and responses in order through pauses", async () => {
    const { channel } = await serve({
      sendStream: (stream) =>
        stream.receive({
          message(request) {
            stream.write(request);
            stream.pause();
            setImmediate(() => stream.resume());
          },
          end: () => stream.end(),
        }),
    });
    const listener = collect<Buffer>();
    const stream = channel.duplexRaw(sendStream, listener);
    const sent = Array.from({ length: 200 }, (_, index) => Buffer.from(String(index)));
    for (const request of sent) stream.write(request);
    stream.end();
    expect(await listener.ended).toBeUndefined();
    expect(listener.messages).toEqual(sent);
  });

  it("end with UNAVAILABLE when the server stops, and tell the server when the client goes", async () => {
    const causes: string[] = [];
    const { channel, server } = await serve({
      checkTransactions(_, stream) {
        stream.onClose((cause) => causes.push(cause));
        stream.send({});
      },
    });
    const [leaving, staying, abort] = [collect(), collect(), new AbortController()];
    channel.serverStream(checkTransactions, {}, leaving, { signal: abort.signal });
    channel.serverStream(checkTransactions, {}, staying);
    await vi.waitFor(() => expect([...leaving.messages, ...staying.messages]).toHaveLength(2), 10_000);
    abort.abort();
    expect((await leaving.ended)?.code).toBe("CANCELLED");
    await vi.waitFor(() => expect(causes).toEqual(["lost"]), 10_000);
    await server.close();
    expect(await staying.ended).toMatchObject({ code: "UNAVAILABLE", retryable: true });
    expect(causes).toEqual(["lost", "ended"]);
  });
});

import { randomBytes } from "node:crypto";
import { expect, it, onTestFinished } from "vitest";
import { Replication } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { silentLogger } from "../../../src/common/util/logger.js";
import { GrpcNetwork, linkService } from "../../../src/cluster/peers/grpc-network.js";
import { Listener } from "../../../src/common/rpc/server/listener.js";
import { RpcServer } from "../../../src/common/rpc/server/rpc-server.js";

const LARGE = randomBytes(10 * 1024 * 1024);

/** Answers a repair with `end` bytes, and refuses one whose `start` is 1. */
async function serve(address = "127.0.0.1:0") {
  const listener = await Listener.bind(address);
  const closings: GantryError[] = [];
  const closed = (error) => void closings.push(error);
  const service = linkService(Replication, {
    follow: () => ({ message() {}, closed }),
    repair: (link) => ({
      message({ start, end }) {
        if (start === 1) throw new GantryError("NOT_LEADER", "Not here.");
        link.send({ bytes: LARGE.subarray(0, end) });
      },
      closed,
    }),
  });
  const server = new RpcServer(listener, [service], silentLogger);
  onTestFinished(() => server.close());
  return { server, listener, address: listener.address, closings };
}

function dial(address: string, network = new GrpcNetwork()) {
  onTestFinished(() => network.close());
  const received: Uint8Array[] = [];
  let closed!: (error: GantryError) => void;
  const ended = new Promise<GantryError>((resolve) => (closed = resolve));
  const link = network.dial(address, Replication.method.repair, {
    message: ({ bytes }) => received.push(bytes),
    closed,
  });
  return { network, link, received, ended };
}

async function linked(address: string, network?: GrpcNetwork) {
  const dialled = dial(address, network);
  dialled.link.send({});
  await expect.poll(() => dialled.received.length).toBe(1);
  return dialled;
}

it("carries large messages in order, and then the error of the accepting end", async () => {
  const { address, closings } = await serve();
  const { link, received, ended } = dial(address);
  for (const end of [LARGE.length, 1, 2]) link.send({ end, copy: { broker: "b".repeat(end) } });
  link.send({ start: 1 });
  expect(await ended).toMatchObject({ code: "NOT_LEADER", reason: "Not here." });
  expect(received.map(({ length }) => length)).toEqual([LARGE.length, 1, 2]);
  expect(LARGE.equals(received[0])).toBe(true);
  expect(closings).toMatchObject([{ code: "NOT_LEADER" }]);
});

it("tells the other end when either one closes or stops", async () => {
  const { address, closings, server } = await serve();
  (await linked(address)).link.close();
  await expect.poll(() => closings).toMatchObject([{ code: "UNAVAILABLE", retryable: true }]);
  const second = await linked(address);
  second.network.close();
  expect((await second.ended).code).toBe("UNAVAILABLE");
  expect((await dial(address, second.network).ended).code).toBe("UNAVAILABLE");
  const third = await linked(address);
  await server.close();
  expect(await third.ended).toMatchObject({ code: "UNAVAILABLE", retryable: true });
  expect(closings).toHaveLength(3);
});

it("notices a killed peer, and reaches it with the first dial after its restart", async () => {
  const { address, listener } = await serve();
  const { network, ended } = await linked(address);
  listener.close();
  expect(await ended).toMatchObject({ code: "UNAVAILABLE", retryable: true });
  expect((await dial(address, network).ended).message).toMatch(/connection refused.*--advertise/);
  await serve(address);
  await linked(address, network);
});

it("reports a malformed address to the listener", async () => {
  expect((await dial("no port").ended).code).toBe("INVALID_ARGUMENT");
});

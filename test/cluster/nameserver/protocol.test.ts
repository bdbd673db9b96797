import { afterAll, beforeAll, expect, it } from "vitest";
import { Forwarding } from "../../../gen/gantry/peer/v1/forwarding_pb.js";
import { Registry } from "../../../gen/gantry/peer/v1/registry_pb.js";
import { Replication } from "../../../gen/gantry/peer/v1/replication_pb.js";
import { startServer } from "../../../src/server/server.js";
import { GrpcNetwork } from "../../../src/cluster/peers/grpc-network.js";

const network = new GrpcNetwork();
let server;
beforeAll(async () => void (server = await startServer()));
afterAll(() => (network.close(), server.close()));

const step = (name, value) => ({ step: { case: name, value } });
const CALLS = {
  registration: [Registry.method.session, (protocol) => step("registration", { protocol, broker: { name: "b" } })],
  replication: [Replication.method.follow, (protocol) => step("hello", { copy: { protocol, broker: "b" } })],
  repair: [Replication.method.repair, (protocol) => ({ copy: { protocol, broker: "b" } })],
  forwarding: [Forwarding.method.forward, (protocol) => step("hello", { protocol })],
};

it.each(Object.keys(CALLS))(
  "refuses %s without a protocol version in common, and says whom to upgrade",
  async (name) => {
    const [method, first] = CALLS[name];
    const answerTo = (protocol) =>
      new Promise((resolve) =>
        network.dial(server.address, method, { message: resolve, closed: resolve }).send(first(protocol)),
      );
    expect(await answerTo({ oldest: 3, newest: 4 })).toMatchObject({
      code: "PROTOCOL_UNSUPPORTED",
      message: expect.stringMatching(/speaks versions 3 to 4 and (.*) speaks versions 1 to 2\. Upgrade \1,/),
    });
    expect(await answerTo(undefined)).toMatchObject({ code: "PROTOCOL_UNSUPPORTED" });
    expect(await answerTo({ oldest: 1, newest: 2 })).not.toMatchObject({ code: "PROTOCOL_UNSUPPORTED" });
  },
);

import { create } from "@bufbuild/protobuf";
import { describe, expect, it } from "vitest";
import {
  CopyReportSchema,
  Fitness,
  HeldGroupSchema,
  SessionRequestSchema,
} from "../../../gen/gantry/peer/v1/registry_pb.js";
import { BrokerRecordSchema } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { Catalog } from "../../../src/cluster/nameserver/store/catalog.js";
import { BrokerReports, reportShards } from "../../../src/cluster/nameserver/recovery/broker-reports.js";
import { PROTOCOL } from "../../../src/common/model/cluster/protocol.js";
import { PART_BYTES } from "../../../src/common/model/cluster/sizes.js";
import { decode, encode } from "../../../src/common/rpc/codec.js";
import { rebuildCatalog } from "../../../src/cluster/nameserver/recovery/rebuild.js";

const quiet = () => undefined;
const logger = { debug: quiet, info: quiet, warn: quiet, error: quiet };
const fit = (synced: number) => ({ epoch: 2, synced, fitness: Fitness.FIT });
const unreadable = {};

/** The record of a shard with these replicas, on brokers a, b and c. */
async function rebuilt(...replicas: object[]) {
  const reports = replicas.map((replica, index) => ({
    ...{ broker: create(BrokerRecordSchema, { name: "abc"[index]! }), clusterId: "0123456789abcdef" },
    ...{ entries: [], revision: 0, topics: [], groups: [] },
    copies: [create(CopyReportSchema, { broker: "abc"[index]!, ...replica })],
  }));
  const evidence = { reports, stored: new Catalog([]), without: [], nowMs: Date.UTC(2027, 0, 1) };
  const { leader, forcedAtEpoch } = (await rebuildCatalog(evidence, logger)).shards.get(0)!;
  return { leader, jumps: forcedAtEpoch > 0 };
}

describe("a rebuilt shard", () => {
  it("goes on from its newest replica, if one other is unreadable", async () => {
    expect(await rebuilt(fit(100), unreadable, fit(900))).toEqual({ leader: "c", jumps: false });
  });

  it("prefers a newer replica that awaits repair to an intact one that fell behind", async () => {
    const repairing = { epoch: 2, synced: 900, damaged: true };
    expect(await rebuilt(fit(100), repairing, repairing)).toEqual({ leader: "b", jumps: false });
  });

  it("reuses no offset if its only complete replica may have fallen behind", async () => {
    expect(await rebuilt(fit(100), unreadable, unreadable)).toEqual({ leader: "a", jumps: true });
    expect(await rebuilt(fit(100), fit(100), { epoch: 2, synced: 900 })).toEqual({ leader: "a", jumps: true });
  });
});

it("a broker reports many definitions in parts, and the rebuild gets them all", async () => {
  const filter = { tags: Array.from({ length: 128 }, (_, tag) => `${tag}`.padEnd(255, "t")) };
  const groups = Array.from({ length: 100 }, (_, index) =>
    create(HeldGroupSchema, { group: { id: `${index}`, settings: { filter } } }),
  );
  const sent: Buffer[] = [];
  const link = { send: (request: object) => sent.push(encode(SessionRequestSchema, request)) };
  link.send({ step: { case: "registration", value: { broker: { name: "a" }, protocol: PROTOCOL } } });
  reportShards(link as never, new Catalog([]), { copies: [], topics: [], groups });
  expect(Math.max(...sent.map(({ length }) => length))).toBeLessThan(1.1 * PART_BYTES);

  const reports = new BrokerReports(["a"], logger);
  const listener = reports.accept({ send: quiet } as never);
  const last = decode(SessionRequestSchema, sent.pop()!);
  for (const bytes of sent) listener.message(decode(SessionRequestSchema, bytes));
  expect(() => listener.message(last)).toThrow(expect.objectContaining({ code: "NOT_LEADER" }));
  expect((await reports.done)[0]!.groups).toEqual(groups);
});

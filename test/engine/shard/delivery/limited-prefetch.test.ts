// A member of a group with a rate limit, whose leases end a round trip after they begin.
import { create } from "@bufbuild/protobuf";
import { expect, it } from "vitest";
import { GroupSchema } from "../../../../gen/gantry/v1/group_pb.js";
import type { PullSink } from "../../../../src/common/model/shard-api.js";
import { Member } from "../../../../src/engine/shard/delivery/dispatch/members/member.js";
import { Permit } from "../../../../src/engine/shard/delivery/dispatch/members/permit.js";
import type { Lease } from "../../../../src/engine/shard/delivery/dispatch/members/lease-table.js";
import type { LoadedRun } from "../../../../src/engine/shard/delivery/dispatch/run-layout.js";
import { TokenBucket } from "../../../../src/common/util/token-bucket.js";

const sink = { roomBytes: () => Infinity, roomMessages: () => Infinity } as PullSink;

/** When it is sent each message, over 12 seconds. It has one handler, and settles nothing from `stallAtMs` on. */
function deliveries(rateLimit: number, roundTripMs: number, stallAtMs = Infinity): number[] {
  const member = new Member("1", { id: "member", name: "", concurrency: 1, keepsSequence: true }, sink, 0);
  member.state = "active";
  const [group, bucket] = [create(GroupSchema, { rateLimit }), new TokenBucket(rateLimit, 0)];
  const layout = {
    endWithin: (_: number, until: number) => until,
    bytesBetween: () => 0,
    expiryAt: () => Infinity,
  };
  const loaded = { run: { record: Buffer.alloc(0) }, layout } as unknown as LoadedRun;
  const sentAtMs: number[] = [];
  for (let nowMs = 0; nowMs < 12_000; nowMs += 5) {
    const oldest = () => member.nextLease - member.leases.size;
    const held = member.leases.size;
    while (nowMs < stallAtMs && sentAtMs[oldest() - 1]! + roundTripMs <= nowMs) {
      const number = oldest();
      member.endLease(member.leases.get(number), number, number + 1, "acknowledged");
    }
    // As in a shard, only a settlement or a permit starts a round.
    if (nowMs > 0 && held === member.leases.size && !member.awaitsPermit) continue;
    bucket.refill(nowMs);
    member.usePermit(new Permit(group, bucket.count));
    member.survey(nowMs);
    while (member.takesHead()) {
      const [offset, terms] = [sentAtMs.length, { priority: 0, suspectLimit: 0 } as Lease["terms"]];
      member.lease(loaded, offset, offset + 1, terms, { monotonicMs: nowMs, wallMs: nowMs }, 60_000);
      sentAtMs.push(nowMs);
      bucket.take(1);
    }
    member.takeFrame(false);
  }
  return sentAtMs;
}

it.each([
  [20, 150],
  [50, 110],
  [1000, 150],
])("reaches %i a second with a round trip of %i ms", (rate, roundTripMs) => {
  const count = deliveries(rate, roundTripMs).filter((atMs) => atMs >= 2000).length;
  expect(Math.abs(count / (10 * rate) - 1)).toBeLessThan(0.05);
});

it("is sent at most 200 ms of the rate while its handler stalls", () => {
  expect(deliveries(100, 5, 5000).filter((atMs) => atMs >= 5000).length).toBeLessThanOrEqual(1 + 20);
});

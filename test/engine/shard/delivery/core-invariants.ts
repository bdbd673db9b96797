/** What must hold inside a dispatch core between any two steps. */
import assert from "node:assert/strict";
import type { DispatchCore } from "../../../../src/engine/shard/delivery/dispatch/dispatch-core.js";

const PRIORITIES = Array.from({ length: 10 }, (_, priority) => priority);

export function checkInvariants(core: DispatchCore): void {
  const backlogs = core["backlogs"];
  const totals = { waitingCount: 0, copyBytes: 0 };
  let readyCount = 0;
  const followers = new Map(core.view.members.map((member) => [member, 0]));
  for (const backlog of backlogs.all()) {
    const { withheld, waiting, sequences, scan } = backlog;
    const { failures, passed } = scan.progress;
    let listed = 0;
    for (const message of waiting.values()) {
      const { offset, sequence, failure, isParked, copy } = message;
      totals.copyBytes += copy?.run.record.length ?? 0;
      assert(!!failure === failures.has(offset), "a waiting message and stored progress disagree on its failure");
      assert(passed.has(offset) === (!!failure || isParked), "a waiting message is in two places, or in none");
      if (!backlog.isListed(message)) continue;
      listed++;
      assert(!sequence || (!sequence.holder && sequence.waiting.at(0) === message), "a ready message is not first");
    }
    assert(
      listed === PRIORITIES.reduce((sum, priority) => sum + backlog.readyAt(priority).size, withheld.size),
      "a ready message does not wait",
    );
    totals.waitingCount += waiting.size;
    readyCount += listed;
    assert(backlogs.tracksKeys || sequences.size === 0, "state for a key while keys are not tracked");
    for (const { holder, leased, parking, boost, key, waiting } of sequences.values()) {
      assert(!!holder === leased.size > 0, "a holder without leases");
      assert(holder ?? parking ?? boost ?? waiting.size > 0, "an empty sequence was kept");
      assert(parking ?? !scan.progress.parked.has(key), "a parked key was forgotten");
      const priorities = leased.toArray().map((number) => holder!.leases.get(number).terms.priority);
      assert(
        priorities.every((priority, at) => at === 0 || priority <= priorities[at - 1]!),
        "a follower may overtake",
      );
      if (holder) followers.set(holder, followers.get(holder)! + leased.size - 1);
    }
  }
  for (const [name, total] of Object.entries(totals)) assert(backlogs.agenda[name as "copyBytes"] === total, name);
  assert(
    PRIORITIES.reduce((sum, priority) => sum + backlogs.agenda.level(priority).readyCount, 0) === readyCount,
    "readyCount",
  );
  for (const [member, count] of followers) {
    assert(member.followers === count, "followers");
    let size = 0;
    for (const { first, end, deadlineMs } of member.leases.all()) {
      size += end - first;
      assert(deadlineMs >= core.deadlineMs, "a deadline would be missed");
    }
    assert(member.leases.size === size, "the count of leases");
  }
}

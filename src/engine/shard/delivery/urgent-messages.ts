/** Finds the messages of one priority in a queue through the Index, however many others lie before them. */
import { deliveryOptionsIn } from "../../../common/model/encoding/delivery-options.js";
import { orderKeyOf } from "../../state/records/message-fields.js";
import { messagesOf, type Run, RUN_HEADER_BYTES, runEnd, type StoredMessage } from "../../state/records/run.js";
import { terms } from "../../state/records/terms.js";
import type { TopicState } from "../../state/topics.js";
import { type RecordFinder, runsIn } from "../record-finder.js";
import type { UrgentMessage, UrgentMessages } from "./dispatch/lookahead.js";
import type { UrgentRead } from "./dispatch/steps.js";

const READ = { runs: 64, bytes: 512 * 1024 };

/** Whether an earlier run has the key, from offset `from` on. Terms can collide, so it may say so wrongly. */
async function mayPrecede(
  reader: RecordFinder,
  topic: TopicState,
  run: Run,
  key: string,
  from: number,
): Promise<boolean> {
  if (run.firstOffset <= from) return false;
  const term = terms.orderKey(topic.id, key, topic.takesMovedKeys(run.queue) ? run.queue : 0);
  return (await reader.scan(term, { major: from, minor: 0 }, 1, run.firstOffset - 1)).length > 0;
}

/** Damaged runs are left out. The group's scan meets them in its turn. */
export async function readUrgent(reader: RecordFinder, topic: TopicState, read: UrgentRead): Promise<UrgentMessages> {
  const { queue, priority, from, until, limit, keysFrom } = read;
  const hits = await reader.search({
    term: terms.priority(topic.id, queue, priority),
    from: { major: from, minor: 0 },
    limit: READ.runs,
    bytesMax: READ.bytes,
    reachMajor: until - 1,
  });
  const { runs, next } = runsIn(hits, topic, queue, until);
  const found: Promise<UrgentMessage>[] = [];
  const follow = async (run: Run, stored: StoredMessage, key: string): Promise<UrgentMessage> => ({
    stored,
    isFirstOfKey: !(await mayPrecede(reader, topic, run, key, keysFrom!)),
  });
  for (const run of runs) {
    const options = deliveryOptionsIn(run.record, RUN_HEADER_BYTES, run.record.length);
    const keys = new Set<string>();
    for (const stored of messagesOf(run, keysFrom ?? from, Math.min(until, runEnd(run)))) {
      const { offset } = stored;
      const key = keysFrom === undefined || !run.hasKeys ? "" : orderKeyOf(stored);
      const isNewKey = key !== "" && keys.size < keys.add(key).size;
      if (offset < from || options[offset - run.firstOffset]!.priority !== priority) continue;
      // An earlier message of its key may be in the damage, so it waits for the scan.
      if (key !== "" && reader.isIncomplete) continue;
      found.push(isNewKey ? follow(run, stored, key) : Promise.resolve({ stored, isFirstOfKey: false }));
      if (found.length === limit) return { messages: await Promise.all(found), next: offset + 1 };
    }
  }
  return { messages: await Promise.all(found), next: hits.at(-1)?.isLast ? until : next };
}

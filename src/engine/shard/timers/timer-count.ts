import { terms } from "../../state/records/terms.js";
import type { Rank } from "../../log/log-store.js";
import { pendingTimerIn, rankAfter } from "../record-hits.js";
import type { Needs } from "../parts.js";

/**
 * Subtracts damaged timers from their topics' counts. A damaged record does not name its topic, so this counts the
 * intact ones. No timer may fire or be cancelled while it runs.
 */
export async function dropLostTimers(deps: Needs<"state" | "journal" | "reader" | "logger">): Promise<void> {
  const { state, journal, reader, logger } = deps;
  const { timers, topics } = state;
  const missing = new Map([...topics.byId.keys()].map((id: string) => [id, timers.pending(id)]));
  const { lastNumber } = timers;
  for (const [wheel, { cursor }] of [...timers.wheels]) {
    for (let from: Rank = { major: cursor.dueAtMs, minor: cursor.number + 1 }; ;) {
      if (journal.stopped) return;
      const hits = await reader.search({ term: terms.timer(wheel), from, limit: 512, bytesMax: 1024 * 1024 });
      if (hits.length === 0) break;
      for (const hit of hits) {
        const topicId = pendingTimerIn(hit)?.held!.topicId;
        if (topicId === undefined || hit.minor > lastNumber) continue;
        missing.set(topicId, (missing.get(topicId) ?? 0) - 1);
      }
      from = rankAfter(hits.at(-1)!);
    }
  }
  const lost = [...missing].filter(([id, count]) => count > 0 && topics.byId.has(id));
  if (lost.length === 0) return;
  journal.write([{ case: "timersLost", value: { counts: Object.fromEntries(lost) } }]);
  for (const [id, count] of lost)
    logger.error(
      { topic: topics.byId.get(id)!.name, count },
      "A delayed message is damaged, and will not be delivered",
    );
}

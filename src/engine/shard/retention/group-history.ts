/** Begins the groups' history on a shard, and reads it back through the Index. */
import type { HistoryEntry } from "../../../../gen/gantry/store/v1/history_pb.js";
import { DeliveryState } from "../../../../gen/gantry/v1/group_pb.js";
import { type Evidence, type MessageOutcome, outcomeOf } from "../../state/groups/message-outcome.js";
import type { GroupState, Subscription } from "../../state/groups/groups.js";
import { gapEntries } from "../../state/groups/history.js";
import { orderKeyOf } from "../../state/records/message-fields.js";
import { messageFilter } from "../../state/filter/message-filter.js";
import { decodeEvent } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { terms } from "../../state/records/terms.js";
import { type LogStore, type Rank, RANK_MAX, type Term } from "../../log/log-store.js";
import type { Needs } from "../parts.js";

/** The most that one lookup reads of one term. Older entries count as lost. */
const ENTRIES_MAX = 1000;
const BYTES_MAX = 16 * 1024 * 1024;
/** One message can have a dead letter for each broadcast member. This leaves some to spare. */
const LETTERS_MAX = 2048;

export type HistoryDeps = Needs<"state" | "reader"> & { store: Pick<LogStore, "hasUnindexedDamage"> };

/** Begins the history once the cluster's format allows it, and again after damage has taken part of it. */
export function keepHistory({ state, journal }: Needs<"state" | "journal">): void {
  if (state.keepsHistory || !journal.allowsFormat(2)) return;
  const gaps = [...state.topics.byId.values()].flatMap((topic) =>
    state.groups.ofTopic(topic.id).flatMap((group) => gapEntries(topic, group)),
  );
  journal.writeInParts([...gaps, { case: "historyKept", value: true }]);
}

/** A term's entries, newest first: those of one offset, or else all. */
async function readEntries(
  { reader }: HistoryDeps,
  term: Term,
  major: number,
  isOurs: (entry: HistoryEntry) => boolean,
): Promise<{ entries: HistoryEntry[]; lostAt: number[] }> {
  const search = { term, from: { major, minor: 0 }, throughMajor: major, limit: ENTRIES_MAX, bytesMax: BYTES_MAX };
  const hits = await reader.search(search);
  const positionOf = ({ minor }: Rank): number => RANK_MAX - minor;
  const events = hits.flatMap(({ records }) => records.map(decodeEvent));
  const lost = hits.filter((hit) => hit.records.length === 0 || (hit === hits.at(-1) && !hit.isLast));
  return {
    entries: events.flatMap((event) => (event.case === "history" && isOurs(event.value) ? event.value : [])),
    lostAt: lost.map(positionOf),
  };
}

async function lettersOf(
  { reader }: HistoryDeps,
  { group, member }: Subscription,
  { queue, offset }: StoredMessage,
): Promise<Evidence["letters"]> {
  const term = terms.deadLetterAt(group.id, queue);
  const found = group.deadLetters.isEmpty
    ? []
    : await reader.scan(term, { major: offset, minor: 0 }, LETTERS_MAX, offset);
  const letters: { number: number; outcome: MessageOutcome }[] = [];
  for (const { minor: number } of found.filter(({ minor }) => group.deadLetters.has(minor))) {
    const [hit] = await reader.deadLetters(group.id, number, 1);
    if (hit?.number !== number) continue;
    const { letter } = hit;
    // A damaged letter does not say whose it is.
    if (!letter)
      letters.push({ number, outcome: { state: group.isBroadcast ? DeliveryState.UNKNOWN : DeliveryState.DEAD } });
    else if (letter.member === member)
      letters.push({ number, outcome: { state: DeliveryState.DEAD, attempts: letter.attempts, error: letter.error } });
  }
  return letters;
}

function passedAt(
  group: GroupState,
  replaced: readonly HistoryEntry[],
  message: StoredMessage,
  position: number,
): boolean {
  const kind = replaced.findLast((entry) => entry.position >= position)?.kind;
  return (kind?.case === "replacedFilter" ? messageFilter(kind.value) : group.passes)(message);
}

/** The outcome of a message that the subscription has settled. */
export async function readOutcome(
  deps: HistoryDeps,
  subscription: Subscription,
  message: StoredMessage,
): Promise<MessageOutcome> {
  const { group, member } = subscription;
  const { queue, offset } = message;
  const isOurs = (entry: HistoryEntry): boolean =>
    entry.groupId === group.id && entry.member === member && entry.queue === queue;
  // The letters come first, so that one which is purged meanwhile is found as a verdict.
  const letters = await lettersOf(deps, subscription, message);
  const verdicts = await readEntries(deps, terms.verdicts(group.id, member, queue), offset, isOurs);
  const checkpoints = await readEntries(deps, terms.checkpoints(group.id, member, queue), 0, isOurs);
  const filters = await readEntries(deps, terms.filters(group.id), 0, ({ groupId }) => groupId === group.id);
  const lostAt = [...verdicts.lostAt, ...checkpoints.lostAt, ...filters.lostAt];
  if (!deps.state.keepsHistory || deps.store.hasUnindexedDamage) lostAt.push(Infinity);
  const passes = (position: number): boolean => passedAt(group, filters.entries, message, position);
  const entries = [...verdicts.entries, ...checkpoints.entries];
  return outcomeOf({ offset, orderKey: orderKeyOf(message), passes }, { entries, letters, lostAt });
}

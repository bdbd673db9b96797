/** Lists, counts, redrives and purges a group's dead letters, a bounded page at a time. */
import { create } from "@bufbuild/protobuf";
import { type DeadLetterStored, FailureState } from "../../../../gen/gantry/store/v1/records_pb.js";
import {
  type CountDeadLettersResponse,
  CountDeadLettersResponseSchema,
  type ListDeadLettersResponse,
  ListDeadLettersResponseSchema,
  type PurgeDeadLettersResponse,
  PurgeDeadLettersResponseSchema,
  type RedriveDeadLettersResponse,
  RedriveDeadLettersResponseSchema,
} from "../../../../gen/gantry/v1/admin_pb.js";
import { DeadLetterSchema, DeliveryState, type Selection } from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupState } from "../../state/groups/groups.js";
import { gapEntries } from "../../state/groups/history.js";
import { orderKeyOf } from "../../state/records/message-fields.js";
import { heldMessage } from "../../state/records/records.js";
import type { StoredMessage } from "../../state/records/run.js";
import { compileSelection } from "../../state/groups/selection.js";
import { deliveryOptionsOf } from "../../../common/model/encoding/delivery-options.js";
import { LIMITS } from "../../../common/model/limits.js";
import { commonestErrors } from "../../../common/model/reports/error-counts.js";
import type { Page } from "../../../common/model/shard-api.js";
import { Intervention, type InterventionDeps, type Target } from "./intervention.js";
import { formatToken, PageBudget, parseToken } from "../queries/page-token.js";
import { OVERHEAD_BYTES_MAX, toReceivedMessage } from "../delivery/received-messages.js";

/** One call reads at most this many times, and about a mebibyte each time. */
const READS_PER_CALL = 4;
const LETTERS_PER_READ = 500;

interface Chosen extends Target {
  readonly letter: DeadLetterStored;
  readonly message: StoredMessage;
  readonly orderKey: string;
}

function* letterNumbers({ deadLetters }: GroupState, from: number, through: number): Generator<number> {
  for (let number = deadLetters.nextPresent(from); number <= through; number = deadLetters.nextPresent(number + 1))
    yield number;
}

/**
 * The next dead letters that match the selection. A page token holds the next number and the last number at the time of
 * the first call, so a redriven message that fails again is not chosen twice.
 */
async function choose(
  { state, reader, logger }: InterventionDeps,
  group: GroupState,
  selection: Selection,
  token: string,
  enough: number = Infinity,
): Promise<{ chosen: Chosen[]; damaged: number; last: number; tokenAt: (number?: number) => string }> {
  const selector = compileSelection(selection, state.shard);
  const [first, lastGiven] = parseToken(token, 2) as [number, number];
  const last = lastGiven || group.lastDeadLetter;
  const chosen: Chosen[] = [];
  let damaged = 0;
  let next = group.deadLetters.nextPresent(first);
  for (let reads = 0; reads < READS_PER_CALL && next <= last && chosen.length < enough; reads++) {
    const found = await reader.deadLetters(group.id, next, LETTERS_PER_READ);
    // Damage may also have kept a letter out of the Index.
    const through = Math.min(last, found.at(-1)?.number ?? last);
    const intact = new Set(found.flatMap(({ number, letter }) => (letter ? number : [])));
    for (const number of letterNumbers(group, next, through)) {
      if (!intact.has(number) && damaged++ === 0)
        logger.error({ topic: group.settings.topic, group: group.settings.name, number }, "A dead letter is damaged");
    }
    for (const { number, letter } of found) {
      if (!letter || number > last || !group.deadLetters.has(number)) continue;
      const { member, offset, error } = letter;
      const message = heldMessage(letter.held!, offset);
      const one = { member, queue: message.queue, offset, orderKey: orderKeyOf(message), error, letter, message };
      if (selector.mayMatch(one) && selector.matches?.(message) !== false) chosen.push(one);
    }
    next = found.length === 0 ? Infinity : group.deadLetters.nextPresent(found.at(-1)!.number + 1);
  }
  return {
    chosen,
    damaged,
    last,
    tokenAt: (number: number = next): string => (number > last ? "" : formatToken(number, last)),
  };
}

function isBlocking(group: GroupState, { member, queue, offset, letter }: Chosen): boolean {
  const failure = group.subscriptions.get(member)?.queue(queue).failures.get(offset);
  return failure?.state === FailureState.DEAD && failure.deadLetter === letter.number;
}

export async function listDeadLetters(
  deps: InterventionDeps,
  group: GroupState,
  selection: Selection,
  page: Page,
): Promise<ListDeadLettersResponse> {
  const { chosen, damaged, tokenAt } = await choose(deps, group, selection, page.token, page.size);
  const response = create(ListDeadLettersResponseSchema, { nextPageToken: tokenAt(), damaged: damaged > 0 });
  const budget = new PageBudget(page.size);
  for (const one of chosen) {
    const { number, attempts, error, diedAtMs, member } = one.letter;
    if (!budget.take(one.message.bytes.length + Buffer.byteLength(error) + member.length + OVERHEAD_BYTES_MAX)) {
      return { ...response, nextPageToken: tokenAt(number) };
    }
    const message = toReceivedMessage(deps.state.shard, one.message);
    const blocking = isBlocking(group, one);
    response.deadLetters.push(
      create(DeadLetterSchema, { message, attempts, error, diedAtMs: BigInt(diedAtMs), member, blocking }),
    );
  }
  return response;
}

export async function countDeadLetters(
  deps: InterventionDeps,
  group: GroupState,
  selection: Selection,
  token: string,
): Promise<CountDeadLettersResponse> {
  const { chosen, damaged, tokenAt } = await choose(deps, group, selection, token);
  return create(CountDeadLettersResponseSchema, {
    count: BigInt(chosen.length),
    errors: commonestErrors(chosen.map(({ letter }) => ({ error: letter.error, count: 1n }))),
    nextPageToken: tokenAt(),
    damaged: damaged > 0,
  });
}

export async function redriveDeadLetters(
  deps: InterventionDeps,
  group: GroupState,
  selection: Selection,
  token: string,
): Promise<RedriveDeadLettersResponse> {
  const { chosen, damaged, tokenAt } = await choose(deps, group, selection, token);
  const left = BigInt(selection.all ? damaged : 0);
  const response = create(RedriveDeadLettersResponseSchema, { left, nextPageToken: tokenAt() });
  const intervention = new Intervention(deps, group);
  for (const one of chosen.filter(({ letter }) => group.deadLetters.has(letter.number))) {
    const subscription = group.subscriptions.get(one.member);
    const progress = subscription?.queue(one.queue);
    const changed = intervention.changed(one);
    // After a seek back, the message may be queued again, be failing again, or have two dead letters.
    const isFree =
      progress !== undefined &&
      !progress.isQueued(one.orderKey, one.offset) &&
      !progress.failures.has(one.offset) &&
      !progress.spilled.has(one.offset) &&
      subscription!.footprint.shortage === "" &&
      !changed.has(one.offset);
    if (isBlocking(group, one) || (isFree && progress.failures.size + changed.size < LIMITS.failuresPerQueue)) {
      const { letter, orderKey, message } = one;
      const { priority } = deliveryOptionsOf(message);
      intervention.redrive(one, { number: letter.number, orderKey, error: letter.error, priority }, message);
      response.redriven++;
    } else response.left++;
  }
  intervention.write();
  return response;
}

export async function purgeDeadLetters(
  deps: InterventionDeps,
  group: GroupState,
  selection: Selection,
  token: string,
): Promise<PurgeDeadLettersResponse> {
  const { chosen, last, tokenAt } = await choose(deps, group, selection, token);
  const live = chosen.filter(({ letter }) => group.deadLetters.has(letter.number));
  const intervention = new Intervention(deps, group);
  for (const one of live) {
    const draft = intervention.change(one);
    draft.revived.push(one.letter.number);
    draft.setVerdict({ ...one.letter, state: DeliveryState.PURGED, deadLetter: one.letter.number });
    if (isBlocking(group, one)) draft.resolved.push(one.offset);
  }
  intervention.write();
  const damaged = tokenAt() === "" && selection.all ? purgeUnreadable(deps, group, last) : 0;
  const purged = live.length + damaged;
  const { topic, name } = group.settings;
  if (purged > 0) deps.logger.warn({ topic, group: name, purged, damaged }, "Dead letters were purged");
  return create(PurgeDeadLettersResponseSchema, { purged: BigInt(purged), nextPageToken: tokenAt() });
}

/** After a purge of everything, the dead letters that remain up to `last` are damaged. Purges and counts them. */
function purgeUnreadable(deps: InterventionDeps, group: GroupState, last: number): number {
  const left = new Set(letterNumbers(group, 0, last));
  const count = left.size;
  if (count === 0) return 0;
  // It is unknown which messages these were, so the outcome of every settled message becomes unknown.
  deps.journal.writeInParts(gapEntries(deps.state.topics.byId.get(group.topicId)!, group));
  const intervention = new Intervention(deps, group);
  const places = [...group.subscriptions.values()].flatMap(({ member, queues }) =>
    [...queues].map(([queue, { dead, failures }]) => ({ member, queue, dead, failures })),
  );
  for (const place of places) {
    for (const { offset, state, deadLetter } of place.failures.values()) {
      if (state !== FailureState.DEAD || !left.delete(deadLetter)) continue;
      const draft = intervention.change({ ...place, offset });
      draft.revived.push(deadLetter);
      draft.resolved.push(offset);
      place.dead--;
    }
  }
  // The queue of each remaining dead letter is unknown, so subtract it from any queue that still counts some.
  for (const number of left) {
    const place = places.find(({ dead }) => dead > 0) ?? places[0] ?? { member: "", queue: 0, dead: 0 };
    intervention.changeQueue(place.member, place.queue).revived.push(number);
    place.dead--;
  }
  intervention.write();
  return count;
}

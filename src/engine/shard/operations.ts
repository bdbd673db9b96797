import { create, type Message, type MessageShape } from "@bufbuild/protobuf";
import { Flow } from "../../../gen/gantry/peer/v1/flow_pb.js";
import { AwaitOutboxResponseSchema, TopicCalls } from "../../../gen/gantry/peer/v1/topic_calls_pb.js";
import { Outcome } from "../../../gen/gantry/v1/transaction_pb.js";
import { Offsets } from "../../../gen/gantry/peer/v1/offsets_pb.js";
import { GantryError } from "../../common/model/errors.js";
import type { FindShard, GroupRef, SendToShard, ShardApi } from "../../common/model/shard-api.js";
import type { LogStore, Space } from "../log/log-store.js";
import { runAdminCall } from "./admin-calls.js";
import { DeadLettering } from "./failures/dead-lettering.js";
import { CheckBacks } from "./transactions/check-backs.js";
import { ClockWatch } from "./retention/clock-watch.js";
import { Compactor } from "./retention/compactor.js";
import { listDeadLetters, purgeDeadLetters, redriveDeadLetters } from "./failures/dead-letters.js";
import { FailureSpill } from "./failures/failure-spill.js";
import { nackInSlices } from "./failures/nack.js";
import { Definitions, type OpenGroup } from "./definitions.js";
import { describeGroup } from "./queries/group-status.js";
import { keepHistory } from "./retention/group-history.js";
import { Lookup } from "./queries/lookup.js";
import { measureShard, type ShardMeasures } from "./queries/measures.js";
import { GroupLimits } from "./delivery/flow/group-limits.js";
import { Memberships } from "./delivery/memberships.js";
import { isFetch, startOffsetCalls } from "./offsets/offset-calls.js";
import type { Basics } from "./parts.js";
import { resolvePosition } from "./delivery/positions.js";
import { countRunning } from "./queries/blockers.js";
import { describeTopic } from "./queries/reports.js";
import { previewSeek } from "./queries/seek-preview.js";
import { surveyShard } from "./queries/survey.js";
import { Retention } from "./retention/retention.js";
import { TimerScheduler } from "./timers/scheduler.js";
import { ackAndSend } from "./outbox/ack-and-send.js";
import { Emitter } from "./outbox/emitter.js";
import { OutboxHold } from "./outbox/outbox-hold.js";
import { OutboxRelay } from "./outbox/outbox-relay.js";
import type { SendListener } from "./send/batch-draft.js";
import { Replies } from "./send/replies.js";
import { Sender } from "./send/sender.js";
import type { Serials } from "./send/serials.js";
import type { SpaceHolders } from "./retention/space-holders.js";
import { TopicRead } from "./delivery/topic-read.js";
import {
  answerUnknown,
  awaitMessages,
  endTransaction,
  listTransactions,
  pacedForOutcomes,
} from "./transactions/transaction-outcomes.js";
import { RecentHalves } from "./transactions/recent-halves.js";
import { actOnDamage } from "./failures/damaged-messages.js";
import { bringRetriesForward, retryWaiting, skipWaiting } from "./failures/waiting-failures.js";

const CLEANING_INTERVAL_MS = 1000;

/** How a leader reaches the shards of its cluster, its own included. */
export interface OtherShards {
  /** Without it, ordered groups get no key that a rebalance has moved here. */
  readonly findShard?: FindShard;
  /** Without it, nothing leaves the outbox. */
  readonly sendTo?: SendToShard;
}

export interface LeaderOperations {
  readonly api: ShardApi;
  readonly outboxHold: OutboxHold;
  /** Ends the streams that the journal does not know of. */
  endStreams(error: GantryError): void;
  measure(): Promise<ShardMeasures>;
}

/** Wires a leader's parts together, and starts their background work. */
export function startOperations(
  basics: Basics,
  store: LogStore,
  space: Space,
  serials: Serials,
  holders: SpaceHolders,
  knownAtMs: number,
  { findShard, sendTo }: OtherShards,
): LeaderOperations {
  const { state, journal, reader, background } = basics;
  const deadLettering: DeadLettering = new DeadLettering(basics, (subscription, queue, offsets) =>
    memberships.dispatcherOf(subscription)?.reconcile(queue, offsets),
  );
  const spill: FailureSpill = new FailureSpill(basics, (subscription) => memberships.dispatcherOf(subscription));
  const limits = new GroupLimits({ ...basics, findShard: (id) => (id === state.shard ? api : findShard?.(id)) });
  const memberships = new Memberships({
    ...basics,
    limits,
    spill,
    findShard,
    exhausted: deadLettering.add.bind(deadLettering),
  });
  const withMembers = { ...basics, memberships, spill, limits };
  const definitions = new Definitions(basics, memberships);
  const scheduler = new TimerScheduler({ ...basics, store, space });
  const checkBacks = new CheckBacks(basics);
  const recentHalves = new RecentHalves();
  const clockWatch = new ClockWatch(basics, knownAtMs, (byMs: number): Promise<void> => {
    checkBacks.clockSteppedBack();
    return bringRetriesForward(withMembers, byMs);
  });
  const replies = new Replies({ ...basics, space, holders });
  const listener: SendListener = {
    delayed: scheduler.added.bind(scheduler),
    hasDueTimers: scheduler.isBehind.bind(scheduler),
    prepared(id, message, others): void {
      recentHalves.add(id, message, others);
      checkBacks.prepared(id);
    },
    requested: replies.requested.bind(replies),
  };
  const forSends = { ...basics, definitions, space, serials, holders, listener };
  const sender = new Sender({ ...forSends, expiryClock: clockWatch.expiryClock });
  const outboxHold = new OutboxHold(basics.clock);
  const relay = new OutboxRelay({ ...basics, sendTo, hold: outboxHold });
  const emitter = new Emitter({ ...forSends, relay });
  const forEmits = { ...forSends, memberships, emitter, relay };
  const forAdmin = { ...withMembers, space, holders, sender, relay, scheduler, replies };
  const runOffsetCall = startOffsetCalls({ ...withMembers, store, deadLettering });
  const forOutcomes = pacedForOutcomes({ ...basics, space, recentHalves, emitter });
  const retention = new Retention({ ...withMembers, clockWatch });
  const compactor = new Compactor({ ...basics, store, space, retention, clockWatch });

  background.repeat(CLEANING_INTERVAL_MS, () => clockWatch.round());
  background.repeat(CLEANING_INTERVAL_MS, () => retention.round());
  background.repeat(CLEANING_INTERVAL_MS, () => compactor.round());
  background.repeat(CLEANING_INTERVAL_MS, () => scheduler.recount());
  background.repeat(CLEANING_INTERVAL_MS, () => Promise.resolve(keepHistory(basics)));
  background.repeat(CLEANING_INTERVAL_MS, () => spill.round());
  keepHistory(basics);
  scheduler.start();
  relay.start();
  deadLettering.start();

  /** An answer, or a refusal, may rest on records that are not committed yet, so it waits for them. */
  async function answer<Result>(work: () => Result | Promise<Result>): Promise<Result> {
    if (journal.stopped) throw journal.stopped;
    try {
      return await work();
    } catch (caught) {
      if (caught instanceof GantryError && caught.outcomeUnknown) throw caught;
      throw journal.stopped ?? caught;
    } finally {
      await journal.committed();
    }
  }

  function answerFor<Result>(ref: GroupRef, work: (open: OpenGroup) => Result | Promise<Result>): Promise<Result> {
    return answer(async () => {
      await definitions.group(ref);
      return work(definitions.current(ref));
    });
  }

  /** For calls that make much of the log dead at once. */
  function freeing<Result>(work: () => Result | Promise<Result>): Promise<Result> {
    return answer(work).finally(() => compactor.lookAgain());
  }

  const api: ShardApi = {
    id: state.shard,
    defineTopic: (topic) => answer(() => void definitions.topic(topic)),
    defineGroup: (ref) => answerFor(ref, () => undefined),
    dropTopic: (topicId) => freeing(() => definitions.dropTopic(topicId)),
    dropGroup: (groupId) => freeing(() => definitions.dropGroup(groupId)),

    send: (batch) => sender.send(batch),
    async endTransaction(id, outcome, caller) {
      const response = await answer(() =>
        outcome === Outcome.UNKNOWN
          ? answerUnknown(state, id, caller, checkBacks.answeredUnknown.bind(checkBacks))
          : endTransaction(forOutcomes, id, outcome, caller),
      );
      if (outcome === Outcome.COMMIT && state.outbox.size > 0) await awaitMessages(state, relay, id);
      return response;
    },
    watchTransactions: (group, producer, sink, owner) => checkBacks.watch(group, producer, sink, owner),
    cancelDelayed: (topic, id) => answer(() => scheduler.cancel(definitions.topic(topic), id)),

    join: (ref, options, sink) =>
      answerFor(ref, async (open) => {
        const start = options.start && (await memberships.startOf(open, options));
        return memberships.join(definitions.current(ref), options, sink, start);
      }),
    async settle(leases, settlement, owner) {
      if (journal.stopped) throw journal.stopped;
      if (settlement.kind === "nack" || settlement.kind === "defer")
        return nackInSlices({ journal, memberships, deadLettering }, leases, settlement, owner);
      const stale = memberships.settle(leases, settlement, owner);
      // Leases live in memory, so moving or releasing one has nothing to wait for.
      if (settlement.kind === "ack") await journal.committed();
      return stale;
    },
    ackAndSend: (leases, emitted, owner) => ackAndSend(forEmits, leases, emitted, owner),
    async *read(topic, request, signal) {
      try {
        yield* new TopicRead(basics, definitions.topic(topic), request).responses(signal);
      } catch (caught) {
        throw journal.stopped ?? caught;
      }
    },

    administer(method, subject, request) {
      const run = async (): Promise<MessageShape<typeof method.output>> => {
        // Opening the topic would define it on a shard that has none of its queues.
        if (method.name === TopicCalls.method.awaitOutbox.name) {
          const isBehind = (await relay.waitForTopic(subject.topic.id)) !== undefined;
          return create(AwaitOutboxResponseSchema, { isBehind }) as Message as MessageShape<typeof method.output>;
        }
        if ("group" in subject) await definitions.group(subject);
        const open = "group" in subject ? definitions.current(subject) : { topic: definitions.topic(subject.topic) };
        return method.parent === Offsets
          ? runOffsetCall(method, open, request)
          : runAdminCall(forAdmin, method, open, request);
      };
      // Permits rest on no record, and a wait for the disk would cap a limited group's rate.
      return isFetch(method) || method.parent === Flow ? run() : answer(run);
    },
    describeTopic: (topic) => answer(() => describeTopic(state, definitions.topic(topic))),
    purgeTopic: (topic) => freeing(() => retention.purge(definitions.topic(topic))),
    describeGroup: (ref) => answerFor(ref, (open) => describeGroup(withMembers, open)),
    survey: (token) => (journal.stopped ? Promise.reject(journal.stopped) : surveyShard(withMembers, token)),
    countRunning: (ref, selection) => answerFor(ref, (open) => countRunning(withMembers, open, selection)),
    previewSeek: (ref, to, queues) => answerFor(ref, (open) => previewSeek(withMembers, open, to, queues)),
    retry: (ref, selection) =>
      answerFor(
        ref,
        async (open) =>
          actOnDamage(withMembers, open.group, selection, "retry") + (await retryWaiting(withMembers, open, selection)),
      ),
    skip: (ref, selection) =>
      answerFor(
        ref,
        async (open) =>
          (await skipWaiting(withMembers, open, selection)) + actOnDamage(withMembers, open.group, selection, "skip"),
      ),

    listDeadLetters: (ref, selection, page) =>
      answerFor(ref, ({ group }) => listDeadLetters(withMembers, group, selection, page)),
    redriveDeadLetters: (ref, selection, token) =>
      answerFor(ref, ({ group }) => redriveDeadLetters(withMembers, group, selection, token)),
    purgeDeadLetters: (ref, selection, token) =>
      answerFor(ref, ({ group }) => purgeDeadLetters(withMembers, group, selection, token)),
    listTransactions: (request, page) => answer(() => listTransactions(state, request, page)),
    find: (topic, request, page) =>
      answer(() => new Lookup({ ...withMembers, store }, definitions.topic(topic), request, page).run()),
    findOffsets: (definition, at) =>
      answer(() => {
        const topic = definitions.topic(definition);
        return resolvePosition(reader, topic, topic.ownQueues, at);
      }),
  };
  return {
    api,
    outboxHold,
    endStreams(error: GantryError): void {
      checkBacks.endAll(error);
      relay.stop();
      outboxHold.end();
    },
    measure: () => measureShard(withMembers),
  };
}

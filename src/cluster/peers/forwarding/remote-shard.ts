/**
 * A ShardApi for a shard that another node leads: each method forwards its call there. If the answer to a write is
 * lost, the error says that its outcome is unknown.
 */
import { type Answer, CallSchema, type ForwardResponse } from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import { packTopicBatch } from "../../../common/model/encoding/topic-batches.js";
import { type GantryError, invariant } from "../../../common/model/errors.js";
import { effectIfSet, effectOf } from "../../../common/model/method-rules.js";
import type { ShardApi } from "../../../common/model/shard-api.js";
import { decode, encode } from "../../../common/rpc/codec.js";
import { packBatch, packSettlement, unpackOutcomes } from "./forward-codec.js";
import type { ForwardedOperation } from "./forward-protocol.js";
import type { CallPlan, LeaderConnection } from "./leader-connection.js";
import { joinRemote, readRemote, watchRemote } from "./remote-streams.js";

type Step = ForwardResponse["step"];
type ResultCase = NonNullable<Answer["result"]["case"]>;
type ResultOf<Case extends ResultCase> = Extract<Answer["result"], { case: Case }>["value"];
type Subject = Pick<CallPlan, "topic" | "group" | "page">;

/** The operations that forwarding.proto marks as reads. Losing the answer to any other leaves its outcome unknown. */
const READS: ReadonlySet<string | undefined> = new Set(
  CallSchema.fields.filter((field) => effectIfSet(field) === "read").map(({ localName }) => localName),
);

/** A shard that another node leads. `connection` returns the connection to that node, or throws. */
export function remoteShard(id: number, connection: () => LeaderConnection): ShardApi {
  async function call<Case extends ResultCase>(
    expected: Case,
    subject: Subject,
    operation: ForwardedOperation,
    writes: boolean = !READS.has(operation.case),
  ): Promise<ResultOf<Case>> {
    const last = await new Promise((step: (step: Step) => void, fail: (error: GantryError) => void): void => {
      connection().begin({ ...subject, operation, writes }, { step, fail });
    });
    const result = last.case === "answer" ? last.value.result : undefined;
    invariant(result?.case === expected, "a leader gave the wrong kind of answer", { expected });
    return result.value as ResultOf<Case>;
  }

  return {
    id,
    defineTopic: async (topic) => void (await call("done", { topic }, { case: "defineTopic", value: {} })),
    defineGroup: async (ref) => void (await call("done", ref, { case: "defineGroup", value: {} })),
    dropTopic: async (value) => void (await call("done", {}, { case: "dropTopic", value })),
    dropGroup: async (value) => void (await call("done", {}, { case: "dropGroup", value })),

    send: async (batch) =>
      unpackOutcomes(await call("outcomes", { topic: batch.topic }, { case: "send", value: packBatch(batch) }), id),
    endTransaction: (id, outcome, caller) =>
      call("transactionEnd", {}, { case: "endTransaction", value: { id, outcome, caller } }),
    watchTransactions: (group, producer, sink, owner) =>
      watchRemote(
        connection(),
        {
          operation: {
            case: "watchTransactions",
            value: { group, producer, owner, answersUnknown: sink.answersUnknown },
          },
          mayIdle: true,
        },
        sink,
      ),
    cancelDelayed: (topic, value) => call("cancelled", { topic }, { case: "cancelDelayed", value }),

    async join(ref, value, { account }) {
      invariant(account, "a pull on another node's shard needs an account");
      return joinRemote(connection(), { ...ref, operation: { case: "join", value } }, account);
    },
    async settle(leases, settlement, owner) {
      const value = { leases: [...leases], kind: packSettlement(settlement), owner };
      return (await call("stale", {}, { case: "settle", value })).spans;
    },
    async ackAndSend(leases, emitted, owner) {
      const sources = emitted.flatMap((batch) => batch.sources);
      const value = { leases: [...leases], batches: emitted.map(packTopicBatch), sources, owner };
      return (await call("stale", {}, { case: "ackAndSend", value })).spans;
    },
    read: (topic, value, signal) =>
      readRemote(connection, { topic, operation: { case: "read", value }, mayIdle: true }, signal),

    async administer(method, subject, request) {
      const value = { method: method.name, request: encode(method.input, request) };
      const writes = effectOf(method, request) !== "read";
      return decode(method.output, await call("admin", subject, { case: "admin", value }, writes));
    },
    survey: (token) => call("survey", { page: { token } }, { case: "survey", value: {} }),
    countRunning: (ref, value) => call("count", ref, { case: "countRunning", value }),
    describeTopic: (topic) => call("topicStatus", { topic }, { case: "describeTopic", value: {} }),
    purgeTopic: (topic) => call("count", { topic }, { case: "purgeTopic", value: {} }),
    describeGroup: (ref) => call("groupStatus", ref, { case: "describeGroup", value: {} }),
    previewSeek: async (ref, to, queues) =>
      (await call("moves", ref, { case: "previewSeek", value: { to, queues: [...queues] } })).moves,
    retry: (ref, value) => call("count", ref, { case: "retry", value }),
    skip: (ref, value) => call("count", ref, { case: "skip", value }),

    listDeadLetters: (ref, value, page) => call("deadLetters", { ...ref, page }, { case: "listDeadLetters", value }),
    redriveDeadLetters: (ref, value, token) =>
      call("redriven", { ...ref, page: { token } }, { case: "redriveDeadLetters", value }),
    purgeDeadLetters: (ref, value, token) =>
      call("purged", { ...ref, page: { token } }, { case: "purgeDeadLetters", value }),
    listTransactions: (value, page) => call("transactions", { page }, { case: "listTransactions", value }),
    find: (topic, value, page) => call("found", { topic, page }, { case: "find", value }),
    async findOffsets(topic, value) {
      const { offsets } = await call("offsets", { topic }, { case: "findOffsets", value });
      return new Map(Object.entries(offsets).map(([queue, offset]) => [Number(queue), Number(offset)]));
    },
  };
}

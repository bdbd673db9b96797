import type { Answer, ForwardResponse } from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import { type GantryError, invariant } from "../../../common/model/errors.js";
import type { ShardApi } from "../../../common/model/shard-api.js";
import { packBatch, packSettlement, unpackOutcomes } from "./forward-codec.js";
import type { Operation } from "./forward-protocol.js";
import type { CallPlan, LeaderConnection } from "./leader-connection.js";
import { joinRemote, readRemote, watchRemote } from "./remote-streams.js";

type Step = ForwardResponse["step"];
type ResultCase = NonNullable<Answer["result"]["case"]>;
type ResultOf<Case extends ResultCase> = Extract<Answer["result"], { case: Case }>["value"];
type Subject = Pick<CallPlan, "topic" | "group" | "page">;

/** A shard that another node leads. `connection` returns the connection to that node, or throws. */
export function remoteShard(id: number, connection: () => LeaderConnection): ShardApi {
  async function call<Case extends ResultCase>(expected: Case, plan: CallPlan): Promise<ResultOf<Case>> {
    const last = await new Promise((step: (step: Step) => void, fail: (error: GantryError) => void): void => {
      connection().begin(plan, { step, fail });
    });
    const result = last.case === "answer" ? last.value.result : undefined;
    invariant(result?.case === expected, "a leader gave the wrong kind of answer", { expected });
    return result.value as ResultOf<Case>;
  }
  const ask = <Case extends ResultCase>(
    expected: Case,
    subject: Subject,
    operation: Operation,
  ): Promise<ResultOf<Case>> => call(expected, { ...subject, operation });
  const write = <Case extends ResultCase>(
    expected: Case,
    subject: Subject,
    operation: Operation,
  ): Promise<ResultOf<Case>> => call(expected, { ...subject, operation, writes: true });

  return {
    id,
    defineTopic: async (topic) => void (await write("done", { topic }, { case: "defineTopic", value: {} })),
    defineGroup: async (ref) => void (await write("done", ref, { case: "defineGroup", value: {} })),
    dropTopic: async (value) => void (await write("done", {}, { case: "dropTopic", value })),
    dropGroup: async (value) => void (await write("done", {}, { case: "dropGroup", value })),

    send: async (batch) =>
      unpackOutcomes(await write("outcomes", { topic: batch.topic }, { case: "send", value: packBatch(batch) }), id),
    endTransaction: (id, outcome, caller) =>
      write("transactionEnd", {}, { case: "endTransaction", value: { id, outcome, caller } }),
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
    cancelDelayed: (topic, value) => write("cancelled", { topic }, { case: "cancelDelayed", value }),

    async join(ref, value, { account }) {
      invariant(account, "a pull on another node's shard needs an account");
      return joinRemote(connection(), { ...ref, operation: { case: "join", value } }, account);
    },
    deleteMember: async (ref, value) => (await write("count", ref, { case: "deleteMember", value })) > 0,
    async settle(leases, settlement, owner) {
      const value = { leases: [...leases], kind: packSettlement(settlement), owner };
      return (await write("stale", {}, { case: "settle", value })).spans;
    },
    read: (topic, value, signal) =>
      readRemote(connection, { topic, operation: { case: "read", value }, mayIdle: true }, signal),

    describeTopic: (topic) => ask("topicStatus", { topic }, { case: "describeTopic", value: {} }),
    purgeTopic: (topic) => write("count", { topic }, { case: "purgeTopic", value: {} }),
    describeGroup: (ref) => ask("groupStatus", ref, { case: "describeGroup", value: {} }),
    previewSeek: async (ref, to, queues) =>
      (await ask("moves", ref, { case: "previewSeek", value: { to, queues: [...queues] } })).moves,
    retry: (ref, value) => write("count", ref, { case: "retry", value }),
    skip: (ref, value) => write("count", ref, { case: "skip", value }),

    listDeadLetters: (ref, value, page) => ask("deadLetters", { ...ref, page }, { case: "listDeadLetters", value }),
    redriveDeadLetters: (ref, value, token) =>
      write("redriven", { ...ref, page: { token } }, { case: "redriveDeadLetters", value }),
    purgeDeadLetters: (ref, value, token) =>
      write("purged", { ...ref, page: { token } }, { case: "purgeDeadLetters", value }),
    listTransactions: (value, page) => ask("transactions", { page }, { case: "listTransactions", value }),
    find: (topic, value, page) => ask("found", { topic, page }, { case: "find", value }),
    async findOffsets(topic, value) {
      const { offsets } = await ask("offsets", { topic }, { case: "findOffsets", value });
      return new Map(Object.entries(offsets).map(([queue, offset]) => [Number(queue), Number(offset)]));
    },
  };
}

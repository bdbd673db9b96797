/** The leader's end of forwarded pulls, reads and check-backs. */
import type { ForwardRequest, TransactionWatch } from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { ReadRequest } from "../../../../gen/gantry/v1/consumer_pb.js";
import type { Group } from "../../../../gen/gantry/v1/group_pb.js";
import {
  type CheckTransactionsResponse,
  CheckTransactionsResponseSchema,
} from "../../../../gen/gantry/v1/producer_pb.js";
import type { Clock } from "../../../common/util/clock.js";
import type {
  CheckSink,
  CreditAccount,
  CreditReport,
  GroupRef,
  JoinOptions,
  Membership,
  ShardApi,
} from "../../../common/model/shard-api.js";
import { CreditSink } from "../../routing/credit-sink.js";
import { deliveryEncoder } from "../../../common/model/encoding/pull-responses.js";
import { joinParts } from "../../../common/model/encoding/wire.js";
import { encode } from "../../../common/rpc/codec.js";
import { CHECK_WINDOW_BYTES, itemCost, READ_WINDOW_BYTES, type ResponseStep } from "./forward-protocol.js";

export type StopReason = "lost" | "stopped";

/** The way back to the caller. It takes nothing more once the call is over. */
export interface Reply {
  send(step: ResponseStep): void;
  fail(caught: unknown): void;
}

export interface ServedStream {
  step(step: ForwardRequest["step"]): void;
  /** Called once, however the call ends. */
  stop(reason: StopReason): void;
}

export function servePull(
  shard: ShardApi,
  ref: GroupRef,
  options: JoinOptions,
  reply: Reply,
  clock: Clock,
): ServedStream {
  const account: CreditAccount = {
    report: ({ response, ...amounts }: CreditReport): void =>
      reply.send({ case: "report", value: { ...amounts, response: joinParts(response) } }),
    changed: (value: Group): void => reply.send({ case: "groupChanged", value }),
    end: (error: unknown): void => reply.fail(error),
    drained: (): void => reply.send({ case: "answer", value: {} }),
  };
  const sink = new CreditSink(account, clock, deliveryEncoder(options));
  let membership: Membership | undefined;
  let stopped = false;
  const begin = (joined: Membership): void => {
    if (stopped) return joined.leave("stopped");
    membership = joined;
    sink.wake = (): void => joined.wake();
    reply.send({ case: "joined", value: joined.handle });
  };
  shard.join(ref, options, sink).then(begin, (caught: unknown): void => reply.fail(caught));
  return {
    step: (step: ForwardRequest["step"]): void => {
      if (step.case === "grant") sink.grant(step.value);
      else if (step.case === "recall") sink.recall();
    },
    stop: (reason: StopReason): void => {
      stopped = true;
      membership?.leave(reason);
    },
  };
}

export function serveRead(shard: ShardApi, topic: TopicDefinition, request: ReadRequest, reply: Reply): ServedStream {
  const abort = new AbortController();
  let roomBytes = READ_WINDOW_BYTES;
  let wake: (() => void) | undefined;
  const pump = async (): Promise<void> => {
    for await (const value of shard.read(topic, request, abort.signal)) {
      roomBytes -= itemCost(value);
      reply.send({ case: "item", value });
      while (roomBytes <= 0 && !abort.signal.aborted)
        await new Promise<void>((resolve: () => void) => (wake = resolve));
      if (abort.signal.aborted) return;
    }
    reply.send({ case: "answer", value: {} });
  };
  pump().catch((caught: unknown): void => reply.fail(caught));
  return {
    step: (step: ForwardRequest["step"]): void => {
      if (step.case === "taken") roomBytes += step.value;
      wake?.();
    },
    stop: (): void => {
      abort.abort();
      wake?.();
    },
  };
}

export function serveChecks(
  shard: ShardApi,
  { group, producer, owner, answersUnknown }: TransactionWatch,
  reply: Reply,
): ServedStream {
  let roomBytes = CHECK_WINDOW_BYTES;
  const sink: CheckSink = {
    answersUnknown,
    hasRoom: (): boolean => roomBytes > 0,
    deliver: (check: CheckTransactionsResponse): void => {
      const value = encode(CheckTransactionsResponseSchema, check);
      roomBytes -= itemCost(value);
      reply.send({ case: "item", value });
    },
    end: (error: unknown): void => reply.fail(error),
  };
  return {
    step: (step: ForwardRequest["step"]): void => {
      if (step.case === "taken") roomBytes += step.value;
    },
    stop: shard.watchTransactions(group, producer, sink, owner),
  };
}

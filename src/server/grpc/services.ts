/** Binds the public gRPC services to the API's operations. */
import type { DescService } from "@bufbuild/protobuf";
import { Access } from "../../../gen/gantry/v1/access_pb.js";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import {
  AckAndSendResponseSchema,
  Consumer,
  type PullRequest,
  type ReadRequest,
  type ReplyRequest,
} from "../../../gen/gantry/v1/consumer_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import {
  type CheckTransactionsRequest,
  PrepareAllResponseSchema,
  Producer,
  type RequestRequest,
} from "../../../gen/gantry/v1/producer_pb.js";
import type { Principal } from "../api/access/access.js";
import type { Operation, Operations } from "../api/access/authorize.js";
import type { Api } from "../api/api.js";
import { mayShareBatch, SendBatcher } from "../api/producer/send-batcher.js";
import { SendBudget, StreamBudget } from "../api/producer/send-budget.js";
import type { Clock } from "../../common/util/clock.js";
import { GantryError } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import type { Logger } from "../../common/util/logger.js";
import { encodeSendResults, type SendOutcome } from "../../common/model/encoding/send-results.js";
import type { CallInfo, DuplexStream, ServerStream } from "../../common/rpc/server/server-stream.js";
import { type Handlers, implement, type ServiceImplementation } from "../../common/rpc/server/service.js";
import { encode } from "../../common/rpc/codec.js";
import { Turns } from "../../engine/shard/turns.js";
import type { Begun } from "../api/consumer/emit-api.js";
import { scanAckAndSend, scanPrepareAll, type StreamedSettlement } from "./scan-steps.js";
import { scanSend } from "./scan-send.js";
import { SendStream } from "./send-stream.js";
import { SettleStream } from "./settle-stream.js";
import type { Settled } from "../api/consumer/lease-spans.js";
import type { ResponseBacklog } from "../../common/rpc/server/response-backlog.js";
import { GrpcResponseStream } from "./grpc-response-stream.js";
import type { ScannedMessages } from "../api/producer/topic-batches.js";
import { admitSend } from "../api/producer/send-admission.js";

export interface FrontOptions {
  readonly api: Api;
  /** For heartbeats, which clients expect in real time. `advanceClock` does not move it. */
  readonly clock: Clock;
  readonly logger: Logger;
  /** Counts the responses of pulls and reads. */
  readonly backlog?: ResponseBacklog;
  identify(call: CallInfo): Principal;
}

/** Fails the call if no message has a receipt. Prefers an unknown outcome, since a refusal means "nothing stored". */
function failIfNoneStored(outcomes: readonly SendOutcome[]): void {
  if (!outcomes.every((outcome: SendOutcome): outcome is GantryError => outcome instanceof GantryError)) return;
  throw outcomes.find((error: GantryError): boolean => error.outcomeUnknown) ?? outcomes[0];
}

function countMessages(lists: readonly ScannedMessages[]): number {
  return lists.reduce((sum, { messages }) => sum + messages.length, 0);
}

/** A handler for each unary method, which runs the operation of the same name for the caller. */
function unaryHandlers<Service extends DescService>(
  service: Service,
  operations: Operations<Service>,
  identify: FrontOptions["identify"],
): Pick<Handlers<Service>, keyof Operations<Service> & keyof Service["method"]> {
  const handlers = service.methods
    .filter(({ methodKind }) => methodKind === "unary")
    .map(({ localName }) => {
      const operation = (operations as Record<string, Operation>)[localName]!;
      return [localName, (request: object, call: CallInfo): unknown => operation(identify(call), request)];
    });
  return Object.fromEntries(handlers) as Handlers<Service>;
}

/**
 * Begins one stream's settlements in order. If one must wait for its quota or for a new topic, the later ones wait too.
 * Only extensions go ahead, so that no lease runs out meanwhile.
 */
function settlerFor(
  { consumer, emits }: Api,
  principal: Principal,
): (settlement: StreamedSettlement) => Promise<Settled> {
  const turns = new Turns();
  return (settlement) => {
    if ("action" in settlement && settlement.action.case === "extend") return consumer.settleOne(principal, settlement);
    const begun = turns.run((): Begun | Promise<Begun> =>
      "action" in settlement
        ? { answer: consumer.settleOne(principal, settlement) }
        : emits.beginStreamed(principal, scanAckAndSend(settlement.encoded)),
    );
    return begun instanceof Promise ? begun.then(({ answer }) => answer) : begun.answer;
  };
}

/** The public services, as thin fronts on the operations. */
export function publicServices({ api, clock, logger, backlog, identify }: FrontOptions): ServiceImplementation[] {
  const { producer, requests, consumer, cluster } = api;
  const budget = new SendBudget();
  const batcher = new SendBatcher(producer, clock);
  const settleLoad = { unansweredBytes: 0 };
  const streamBudget = new StreamBudget(clock);

  /** The handler that runs one of `owner`'s operations for the caller. */
  const call =
    <Request, Response>(owner: object, operation: (principal: Principal, request: Request) => Response) =>
    (request: Request, info: CallInfo): Response =>
      operation.call(owner, identify(info), request);

  /** Runs `store` under the caller's quota and the memory budget of unary sends. */
  const admit = <Result>(
    principal: Principal,
    info: CallInfo,
    messages: number,
    bytes: number,
    store: () => Promise<Result>,
  ): Promise<Result> => {
    const demand = { principal, client: info.getPeer(), messages, bytes, patienceMs: LIMITS.quotaWaitMs };
    return admitSend(api.quotas, budget, demand, store);
  };

  const send = async (request: Buffer, info: CallInfo): Promise<Buffer> => {
    const principal = identify(info);
    const scanned = scanSend(request);
    const outcomes = await admit(principal, info, scanned.messages.length, request.length, () =>
      mayShareBatch(scanned)
        ? batcher.send(principal, scanned.topic, scanned.messages)
        : producer.send(principal, scanned),
    );
    failIfNoneStored(outcomes);
    return encodeSendResults(outcomes);
  };

  const prepareAll = async (request: Buffer, info: CallInfo): Promise<Buffer> => {
    const principal = identify(info);
    const scanned = scanPrepareAll(request);
    const prepared = await admit(principal, info, countMessages(scanned.topics), request.length, () =>
      producer.prepareAll(principal, scanned),
    );
    return encode(PrepareAllResponseSchema, prepared);
  };

  const ackAndSend = async (request: Buffer, info: CallInfo): Promise<Buffer> => {
    const principal = identify(info);
    const scanned = scanAckAndSend(request);
    const settled = await admit(principal, info, countMessages(scanned.emissions), request.length, () =>
      api.emits.ackAndSend(principal, scanned),
    );
    return encode(AckAndSendResponseSchema, settled);
  };

  const request = (asked: RequestRequest, info: CallInfo): ReturnType<typeof requests.request> => {
    const principal = identify(info);
    return requests.request(principal, asked, {
      admit: (bytes, store) => admit(principal, info, 1, bytes, store),
      hasGone: (): boolean => info.cancelled === true,
    });
  };

  const reply = (answer: ReplyRequest, info: CallInfo): ReturnType<typeof requests.reply> => {
    const principal = identify(info);
    return requests.reply(principal, answer, (bytes, store) => admit(principal, info, 1, bytes, store));
  };

  const deliveries = (stream: ServerStream): GrpcResponseStream => {
    if (backlog) stream.countIn(backlog);
    return new GrpcResponseStream(stream, clock);
  };
  return [
    implement(Producer, {
      send: { raw: send },
      sendStream(stream: DuplexStream): void {
        const { quotas } = api;
        stream.receive(new SendStream(stream, identify(stream), { producer, quotas, budget: streamBudget, logger }));
      },
      prepareAll: { raw: prepareAll },
      endTransaction: call(producer, producer.endTransaction),
      endTransactions: call(producer, producer.endTransactions),
      checkTransactions: (request: CheckTransactionsRequest, stream: ServerStream): void =>
        producer.checkTransactions(identify(stream), request, new GrpcResponseStream(stream, clock)),
      request,
      cancelDelayed: call(producer, producer.cancelDelayed),
    }),
    implement(Consumer, {
      pull: (request: PullRequest, stream: ServerStream): Promise<void> =>
        consumer.pull(identify(stream), request, deliveries(stream)),
      read: (request: ReadRequest, stream: ServerStream): Promise<void> =>
        consumer.read(identify(stream), request, deliveries(stream)),
      ack: call(consumer, consumer.ack),
      ackAndSend: { raw: ackAndSend },
      nack: call(consumer, consumer.nack),
      defer: call(consumer, consumer.defer),
      extend: call(consumer, consumer.extend),
      release: call(consumer, consumer.release),
      reply,
      settle(stream: DuplexStream): void {
        const principal = identify(stream);
        consumer.checkMaySettle(principal);
        const settle = settlerFor(api, principal);
        stream.receive(new SettleStream(stream, { settle, load: settleLoad, logger }));
      },
    }),
    implement(Admin, unaryHandlers(Admin, api.admin, identify)),
    implement(Access, unaryHandlers(Access, api.principals, identify)),
    implement(NameServer, {
      ...unaryHandlers(NameServer, cluster, identify),
      watchCluster: (_: unknown, stream: ServerStream): void =>
        cluster.watchCluster(identify(stream), new GrpcResponseStream(stream, clock)),
    }),
  ];
}

/**
 * The leader's end of forwarding. Calls reach the shard in the order in which they arrive, and the calls that wait for an
 * answer are bounded for the broker as a whole.
 */
import {
  type Call,
  type ForwardHello,
  Forwarding,
  ForwardRequestSchema,
  ForwardResponseSchema,
} from "../../../../gen/gantry/peer/v1/forwarding_pb.js";
import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import type { Clock } from "../../../common/util/clock.js";
import { SILENCE_TICKS, startTicking } from "../../../common/model/cluster/cluster-timing.js";
import { errorToProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import { checkProtocol } from "../../../common/model/cluster/protocol.js";
import type { ShardApi } from "../../../common/model/shard-api.js";
import { malformed } from "../../../common/model/encoding/wire.js";
import { decode, encode } from "../../../common/rpc/codec.js";
import type { ResponseBacklog } from "../../../common/rpc/server/response-backlog.js";
import type { DuplexStream, RequestListener } from "../../../common/rpc/server/server-stream.js";
import { implement, type ServiceImplementation } from "../../../common/rpc/server/service.js";
import { TRANSPORT_REQUEST_BYTES } from "../../../common/rpc/transport.js";
import { StreamHeartbeat, type ResponseStep, TOPIC_SLOTS } from "./forward-protocol.js";
import { topicOf } from "./forward-codec.js";
import { answerCall, groupOf } from "./forwarded-calls.js";
import {
  type Reply,
  serveChecks,
  type ServedStream,
  servePull,
  serveRead,
  type StopReason,
} from "./forwarded-streams.js";
import type { LocalShards } from "../local-shards.js";
import { linkClosed } from "../peer-channel.js";
import { tooLarge } from "../../../common/model/at-limit.js";

/** Each forwarding node limits its own callers to far less. This bound matters with many nodes and a disk that hangs. */
const UNANSWERED_BYTES_MAX = 256 * 1024 * 1024;
const CALL_OVERHEAD_BYTES = 2048;

export interface ForwardingOptions {
  readonly clusterId: string;
  readonly local: Pick<LocalShards, "shard">;
  /** Only where the name server is in this process: any other broker may not have heard of a new shard yet. */
  readonly hasShard?: ((id: number) => boolean) | undefined;
  readonly clock: Clock;
  readonly logger: Logger;
  /** Counts the responses, which carry the messages of forwarded pulls and reads. */
  readonly backlog?: ResponseBacklog;
}

/** One node's calls to one shard. */
class ServedConnection implements RequestListener {
  private readonly heartbeat: StreamHeartbeat = new StreamHeartbeat();
  private readonly topics: Map<number, TopicDefinition> = new Map();
  private readonly streams: Map<number, ServedStream> = new Map();
  private hello: ForwardHello | undefined;
  private unanswered: number = 0;
  /** Set once the server is stopping. The connection ends when its calls are answered. */
  private shutdown: GantryError | undefined;

  /** `load` is shared by all connections. */
  constructor(
    private readonly options: ForwardingOptions,
    private readonly stream: DuplexStream,
    private readonly load: { unansweredBytes: number },
  ) {
    const ticker = startTicking(options.clock, (): void => this.tick());
    stream.onClose((): void => {
      ticker.cancel();
      this.stopStreams("lost");
    });
    stream.onShutdown = (error: GantryError): void => {
      this.shutdown = error;
      for (const number of [...this.streams.keys()]) this.replyTo(number).fail(error);
      if (this.unanswered === 0) stream.end(error);
    };
  }

  message(request: Buffer): void {
    this.heartbeat.heard();
    try {
      const { number, step } = decode(ForwardRequestSchema, request);
      if (!this.hello) this.acceptHello(step.case === "hello" ? step.value : undefined);
      else if (step.case === "call") this.begin(number, step.value, request.length + CALL_OVERHEAD_BYTES);
      else if (step.case === "hangup") this.stopStream(number, step.value.lost ? "lost" : "stopped");
      else if (step.case === "goodbye") this.stopStreams("stopped");
      else this.streams.get(number)?.step(step);
    } catch (caught) {
      const { code, reason, hint } = this.report(caught);
      this.stopStreams("stopped");
      this.stream.end(new GantryError(code, reason, { hint, outcomeUnknown: this.hello !== undefined }));
    }
  }

  /** grpc-js also reports a broken connection this way, so it does not mean that the members stopped cleanly. */
  end(): void {
    this.stream.end();
  }

  private acceptHello(hello: ForwardHello | undefined): void {
    checkProtocol(hello?.protocol, "the node that forwards", "the shard's leader");
    if (hello?.clusterId !== this.options.clusterId) {
      throw new GantryError("ADDRESS_UNUSABLE", "The node at that address belongs to another cluster.", {
        hint: "Check the addresses that brokers give with --advertise.",
      });
    }
    this.hello = hello;
    this.send(0, { case: "welcome", value: {} });
  }

  private begin(number: number, call: Call, costBytes: number): void {
    if (call.topicSlot > TOPIC_SLOTS || this.streams.has(number)) throw malformed("a call's number or slot is wrong");
    // If the log named a shard that does not exist, the next start would refuse to run, as it does for a lost folder.
    const { hasShard } = this.options;
    if (hasShard && call.topic?.queueShards.some((id: number): boolean => !hasShard(id)))
      throw malformed("a forwarded topic is on a shard that does not exist");
    if (call.topic) this.topics.set(call.topicSlot, call.topic);
    else call.topic = this.topics.get(call.topicSlot);
    try {
      const shard = this.shard();
      const served = this.serve(shard, call, this.replyTo(number));
      if (served) this.streams.set(number, served);
      else void this.answer(number, shard, call, costBytes);
    } catch (caught) {
      this.send(number, this.failure(caught));
    }
  }

  private shard(): ShardApi {
    if (this.shutdown) throw this.shutdown;
    const { shard: id, broker, address } = this.hello!;
    const shard = this.options.local.shard(id);
    if (shard) return shard;
    const reason = `The node at ${address}, which should be broker ${quote(broker)}, does not lead shard ${id}.`;
    throw new GantryError("NOT_LEADER", reason, {
      hint: "Try again shortly. If it lasts, check that broker's --advertise address.",
      retryable: true,
    });
  }

  /** Undefined unless the call is a stream. */
  private serve(shard: ShardApi, call: Call, reply: Reply): ServedStream | undefined {
    const { operation } = call;
    if (operation.case === "join") return servePull(shard, groupOf(call), operation.value, reply, this.options.clock);
    if (operation.case === "read") return serveRead(shard, topicOf(call), operation.value, reply);
    return operation.case === "watchTransactions" ? serveChecks(shard, operation.value, reply) : undefined;
  }

  private async answer(number: number, shard: ShardApi, call: Call, costBytes: number): Promise<void> {
    this.unanswered++;
    this.load.unansweredBytes += costBytes;
    try {
      if (this.load.unansweredBytes > UNANSWERED_BYTES_MAX) {
        throw new GantryError(
          "BROKER_BUSY",
          `The leader of shard ${shard.id} has more calls waiting than it can hold.`,
          {
            hint: "Try again shortly.",
            retryable: true,
          },
        );
      }
      this.send(number, { case: "answer", value: { result: await answerCall(shard, call) } });
    } catch (caught) {
      this.send(number, this.failure(caught));
    }
    this.load.unansweredBytes -= costBytes;
    if (--this.unanswered === 0 && this.shutdown) this.stream.end(this.shutdown);
  }

  private replyTo(number: number): Reply {
    const send = (step: ResponseStep): void => {
      if (!this.streams.has(number)) return;
      this.send(number, step);
      if (step?.case === "answer" || step?.case === "error") this.stopStream(number, "stopped");
    };
    return { send, fail: (caught: unknown): void => send(this.failure(caught)) };
  }

  private send(number: number, step: ResponseStep): void {
    const response = encode(ForwardResponseSchema, { number, step });
    // The caller could only drop the whole connection.
    if (response.length > TRANSPORT_REQUEST_BYTES) {
      throw tooLarge("answer", response.length, TRANSPORT_REQUEST_BYTES, "bytes", "Ask for less at once.");
    }
    this.heartbeat.sent();
    this.stream.write(response);
  }

  private failure(caught: unknown): ResponseStep {
    return { case: "error", value: errorToProto(this.report(caught)) };
  }

  private report(caught: unknown): GantryError {
    const error = GantryError.from(caught);
    if (error.code === "INTERNAL") {
      this.options.logger.error({ err: error.cause ?? error }, "A forwarded call failed unexpectedly");
    }
    return error;
  }

  private stopStream(number: number, reason: StopReason): void {
    const served = this.streams.get(number);
    this.streams.delete(number);
    served?.stop(reason);
  }

  private stopStreams(reason: StopReason): void {
    for (const number of [...this.streams.keys()]) this.stopStream(number, reason);
  }

  private tick(): void {
    if (this.heartbeat.tick() && this.hello) this.send(0, undefined);
    if (this.heartbeat.ticksSinceHeard >= SILENCE_TICKS)
      this.stream.end(linkClosed("It heard nothing from this node for too long."));
  }
}

/** Lets other nodes of the cluster call the shards that this broker leads. */
export function forwardingService(options: ForwardingOptions): ServiceImplementation {
  const load = { unansweredBytes: 0 };
  const forward = (stream: DuplexStream): void => {
    if (options.backlog) stream.countIn(options.backlog);
    stream.receive(new ServedConnection(options, stream, load));
  };
  return { ...implement(Forwarding, { forward }), unlisted: true };
}

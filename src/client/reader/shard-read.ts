/** One shard's part of a read, and how far it has come. Each shard has its own stream, so that each resumes alone. */
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { Consumer, ReadRequestSchema, ReadResponseSchema, type ReadStart } from "../../../gen/gantry/v1/consumer_pb.js";
import { Outcome, type TransactionNotice as NoticeProto } from "../../../gen/gantry/v1/transaction_pb.js";
import { errorFromProto } from "../../common/model/encoding/error-proto.js";
import { GantryError, quote } from "../../common/model/errors.js";
import { decode, encode } from "../../common/rpc/codec.js";
import type { Connection } from "../connection/connection.js";
import { DecodedMessage, splitResponse } from "../messages/message-decoder.js";
import { filterToProto, isOffsets, offsetsFromProto, positionToProto } from "./positions.js";
import type { Gap, Message, Position, QueueOffsets, ReadOptions, TransactionNotice } from "../types.js";
import { WatchedStream } from "../connection/watched-stream.js";

/** A read's options, with bare offsets given their queue. */
export interface ReadPlan extends Omit<ReadOptions, "from" | "until" | "queue"> {
  readonly from: Position | undefined;
  readonly until: Position | undefined;
  readonly queues: readonly number[];
}

/** What one response brought. Its gaps lie before the later messages of their queues. */
export interface Chunk {
  readonly messages: readonly Message[];
  readonly notices: readonly TransactionNotice[];
  readonly gaps: readonly Gap[];
}

function noticeFromProto(notice: NoticeProto): TransactionNotice {
  const { id, outcome, queue, offset, lookupKeys } = notice;
  return {
    id,
    state: outcome === Outcome.COMMIT ? "committed" : outcome === Outcome.ROLLBACK ? "rolled-back" : "prepared",
    transactionGroup: notice.group,
    tag: notice.tag || undefined,
    orderKey: notice.orderKey || undefined,
    lookupKeys,
    queue,
    offset: offset === undefined ? undefined : Number(offset),
    time: new Date(Number(notice.timeMs)),
  };
}

export class ShardRead {
  queues: readonly number[];
  stream: WatchedStream | undefined;
  finished: boolean = false;
  /** The next offset of each queue, once the broker has said where the read starts. */
  private next: QueueOffsets | undefined;
  private until: QueueOffsets = {};
  private noticesAfter: string = "";
  private atReplica: boolean = false;
  private needsLeader: boolean = false;

  constructor(
    private readonly connection: Connection,
    private readonly plan: ReadPlan,
    readonly shard: number,
    queues: readonly number[],
  ) {
    this.queues = queues;
  }

  get hasStarted(): boolean {
    return this.next !== undefined;
  }

  /** Streams from where it left off. Resolves at the end of the read, and rejects if the stream breaks. */
  run(deliver: (chunk: Chunk) => void): Promise<void> {
    return new Promise((resolve: () => void, reject: (error: GantryError) => void): void => {
      const preferred = !this.needsLeader && this.plan.preferReplica;
      this.atReplica = this.needsLeader = false;
      const replica = preferred ? this.connection.replicaFor(this.shard, preferred) : undefined;
      this.atReplica = replica !== undefined;
      const channel = replica ?? this.connection.channelFor(this.shard);
      this.stream = new WatchedStream(this.connection, channel, Consumer.method.read, this.request(), {
        message: (bytes: Buffer): void => deliver(this.receive(bytes)),
        end: (error: GantryError | undefined): void => {
          this.stream = undefined;
          if (error) reject(error);
          else resolve();
        },
      });
    });
  }

  /**
   * After a follower has failed, sends the next run to the leader. Even a refusal may only mean that the follower lags.
   */
  fallBack(): boolean {
    return (this.needsLeader = this.atReplica);
  }

  followRoutes(): void {
    const { connection, shard, stream } = this;
    if (!stream) return;
    const { channel } = stream;
    if (this.atReplica ? connection.hasReplicaMoved(shard, channel) : connection.hasMoved(shard, channel))
      stream.moveOn();
  }

  /** Moves past what retention removed while the stream was down, and returns it. Undefined if that was nothing. */
  async skipRemoved(signal: AbortSignal): Promise<Gap[] | undefined> {
    const { topic } = this.plan;
    const request = { topic, at: positionToProto("earliest") };
    const { offsets } = await this.connection.call(Admin.method.findOffsets, request, { signal });
    const overtaken = this.queues.filter((queue: number) => (offsets[queue] ?? 0) > (this.next![queue] ?? Infinity));
    if (overtaken.length === 0) return undefined;
    return overtaken.flatMap((queue: number): Gap[] => {
      const offset = this.next![queue]!;
      const earliest = Number(offsets[queue]);
      const count = Math.min(earliest, this.until[queue] ?? Infinity) - offset;
      this.next![queue] = earliest;
      const reason = `Offsets ${offset} to ${offset + count - 1} of queue ${queue} of topic ${quote(topic)} were removed before they were read.`;
      const error = new GantryError("OFFSET_OUT_OF_RANGE", reason, { hint: "Read faster, or keep messages longer." });
      return count > 0 ? [{ queue, offset, count, error }] : [];
    });
  }

  private request(): Buffer {
    const { topic, follow, from, until, onTransactionNotice } = this.plan;
    const knowsEnd = this.queues.every((queue: number): boolean => queue in this.until);
    return encode(ReadRequestSchema, {
      topic,
      queues: [...this.queues],
      start: positionToProto(this.own(this.next ?? from)),
      until: positionToProto(this.own(knowsEnd || (this.next && until === "latest") ? this.until : until)),
      follow,
      filter: filterToProto(this.plan),
      transactionNotices: onTransactionNotice !== undefined,
      noticesAfter: this.noticesAfter === "" ? {} : { [this.shard]: this.noticesAfter },
      reportStarts: true,
      fromReplica: this.atReplica,
    });
  }

  private own(place: Position | undefined): Position | undefined {
    if (!isOffsets(place)) return place;
    const named = this.queues.filter((queue: number): boolean => queue in place);
    return named.length > 0 ? Object.fromEntries(named.map((queue: number) => [queue, place[queue]!])) : undefined;
  }

  private receive(bytes: Buffer): Chunk {
    const { bounds, rest } = splitResponse(bytes);
    const { starts, notices, gaps } = decode(ReadResponseSchema, rest);
    for (const start of starts) if (start.shard === this.shard) this.begin(start);
    const next = this.next!;
    const messages: Message[] = [];
    for (let index = 0; index < bounds.length; index += 2) {
      const message = new DecodedMessage(this.plan.topic, bytes, bounds[index]!, bounds[index + 1]!);
      next[message.queue] = message.offset + 1;
      messages.push(message);
    }
    for (const { queue, offset, count } of gaps) next[queue] = Math.max(next[queue] ?? 0, Number(offset + count));
    this.noticesAfter = notices.at(-1)?.cursor ?? this.noticesAfter;
    return {
      messages,
      notices: notices.map(noticeFromProto),
      gaps: gaps.map(({ queue, offset, count, error }): Gap => ({
        queue,
        offset: Number(offset),
        count: Number(count),
        error: errorFromProto(error!),
      })),
    };
  }

  private begin(start: ReadStart): void {
    this.next = { ...offsetsFromProto(start.start), ...this.next };
    this.until = { ...offsetsFromProto(start.until), ...this.until };
    this.noticesAfter ||= start.noticesAfter;
  }
}

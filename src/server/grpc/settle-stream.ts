/** One Settle call: settlements go to the shards in the order received, and each is answered when it is done. */
import { SettleResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { errorToProto } from "../../common/model/encoding/error-proto.js";
import { encodeDone, readAcks } from "../../common/model/encoding/settle-frames.js";
import { GantryError } from "../../common/model/errors.js";
import { LIMITS } from "../../common/model/limits.js";
import { encode } from "../../common/rpc/codec.js";
import type { DuplexStream, RequestListener } from "../../common/rpc/server/server-stream.js";
import type { Logger } from "../../common/util/logger.js";
import { Turnstile } from "../../common/util/turnstile.js";
import { checkCount } from "../api/checks.js";
import type { Settled } from "../api/consumer/lease-spans.js";
import { reportError } from "../api/report-error.js";
import { scanSettlements, type StreamedSettlement } from "./scan-steps.js";

/** What a settlement holds in memory while it waits, beside its share of the request. */
const SETTLEMENT_OVERHEAD_BYTES = 1024;
/** At any of these, a stream stops reading. */
const UNANSWERED_BYTES_MAX = 4 * 1024 * 1024;
const UNREAD_RESPONSE_BYTES_MAX = 1024 * 1024;
/** For all streams together. Past this, each stream reads one request at a time. */
const ALL_UNANSWERED_BYTES_MAX = 64 * 1024 * 1024;
/** How many settlements begin in one turn of the event loop. */
const TURN_SETTLEMENTS = 128;
/** Results share a response up to this size. A larger one travels alone. */
const RESPONSE_BYTES = 256 * 1024;

export interface SettleStreamDeps {
  settle(settlement: StreamedSettlement): Promise<Settled>;
  /** Shared by all of a port's streams. */
  readonly load: { unansweredBytes: number };
  readonly logger: Logger;
}

function settlementsIn(request: Buffer): StreamedSettlement[] {
  const acks = request.length <= LIMITS.requestItems ? readAcks(request) : undefined;
  return acks ?? scanSettlements(request);
}

function encodeResult(id: bigint, settled: Settled): Buffer {
  const isPlain =
    settled.stale.length + settled.staleOmitted + settled.staleLeases.length === 0 && !settled.refused?.length;
  if (isPlain && id > 0 && id <= Number.MAX_SAFE_INTEGER) return encodeDone(Number(id));
  return encode(SettleResponseSchema, { results: [{ id, ...settled }] });
}

export class SettleStream implements RequestListener {
  private unansweredBytes: number = 0;
  private readonly turnstile: Turnstile = new Turnstile(TURN_SETTLEMENTS);
  /** Encoded SettleResponses of one result each. Joined, they are one response. */
  private results: Buffer[] = [];
  private resultBytes: number = 0;
  /** Set once no more requests are taken: how the stream ends when all are answered. */
  private ending: { error: GantryError | undefined } | undefined;

  constructor(
    private readonly stream: DuplexStream,
    private readonly deps: SettleStreamDeps,
  ) {
    stream.onFlush = (): void => this.regulate();
    stream.onShutdown = (error: GantryError): void => this.end(error);
  }

  message(request: Buffer): void {
    if (this.ending) return;
    try {
      const settlements = settlementsIn(request);
      checkCount("settlements", settlements.length, LIMITS.settlementsPerRequest, "settlements");
      if (settlements.length === 0) return;
      const costBytes = SETTLEMENT_OVERHEAD_BYTES + Math.ceil(request.length / settlements.length);
      this.count(costBytes * settlements.length);
      for (const settlement of settlements) this.turnstile.run((): void => void this.answer(settlement, costBytes));
      this.regulate();
    } catch (caught) {
      this.end(GantryError.from(caught));
    }
  }

  end(error?: GantryError): void {
    this.ending ??= { error };
    this.flush();
  }

  private async answer(settlement: StreamedSettlement, costBytes: number): Promise<void> {
    const { id } = settlement;
    let result: Buffer;
    try {
      result = encodeResult(id, await this.deps.settle(settlement));
    } catch (caught) {
      const error = reportError(caught, this.deps.logger, "A settlement");
      result = encode(SettleResponseSchema, { results: [{ id, error: errorToProto(error) }] });
    }
    if (this.resultBytes + result.length > RESPONSE_BYTES) this.flush();
    this.count(-costBytes);
    this.resultBytes += result.length;
    // The next tick comes after every settlement that the same sync has finished.
    if (this.results.push(result) === 1) process.nextTick((): void => this.flush());
  }

  private count(bytes: number): void {
    this.unansweredBytes += bytes;
    this.deps.load.unansweredBytes += bytes;
  }

  private flush(): void {
    if (this.results.length > 0) this.stream.write(Buffer.concat(this.results, this.resultBytes));
    this.results = [];
    this.resultBytes = 0;
    if (this.ending && this.unansweredBytes === 0) this.stream.end(this.ending.error);
    else this.regulate();
  }

  private regulate(): void {
    const isContended = this.deps.load.unansweredBytes >= ALL_UNANSWERED_BYTES_MAX;
    const isFull = this.unansweredBytes > (isContended ? 0 : UNANSWERED_BYTES_MAX);
    if (isFull || this.stream.bufferedBytes >= UNREAD_RESPONSE_BYTES_MAX) this.stream.pause();
    else this.stream.resume();
  }
}

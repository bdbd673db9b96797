/** Sends lines without waiting for each answer, stops at the first failure, and keeps an exact account. */
import type { OutgoingMessage, Receipt } from "../../client/index.js";
import { GantryError } from "../../common/model/errors.js";
import { checkMessage } from "../../common/model/encoding/message-encoder.js";
import type { Line, LineReader } from "./line-reader.js";
import { counted, formatCount } from "../../common/util/count-text.js";

/** Room is checked after this many sends. Even at their largest, their keys and properties fit the SDK's buffer. */
const SENDS_PER_CHECK = 256;
/** The SDK bounds bytes, but each unanswered send also costs some objects, however short its line. */
const UNANSWERED_MAX = 16_384;

export interface Destination {
  /** A result for each message, in order. Never rejects. */
  send(messages: readonly OutgoingMessage[]): Promise<readonly (Receipt | Error)[]>;
  waitForRoom(): Promise<void>;
  countQueues(): Promise<number>;
  /** Called for each stored message. */
  stored?(lineNumber: number, receipt: Receipt): void;
}

export interface LineFailure {
  readonly lineNumber: number;
  readonly error: Error;
}

export class LineSender {
  /** Includes duplicates. */
  sent: number = 0;
  duplicates: number = 0;
  /** The earliest line that was not sent. */
  failure: LineFailure | undefined;
  private started: number = 0;
  private unanswered: number = 0;
  private unknown: number = 0;
  private startedBeforeFailure: number = 0;
  private knownQueues: number = 0;
  /** Started, and not yet handed to the destination. */
  private gathered: { lineNumbers: number[]; messages: OutgoingMessage[] } = { lineNumbers: [], messages: [] };
  private waiter: { unansweredMax: number; resume: () => void } | undefined;
  private readonly halt: AbortController = new AbortController();

  constructor(
    private readonly destination: Destination,
    /** Undefined leaves the line out. */
    private readonly toMessage: (line: Line) => OutgoingMessage | undefined,
  ) {}

  /** Aborts when reading should stop. */
  get signal(): AbortSignal {
    return this.halt.signal;
  }

  /** Nothing from the failed line on was stored, or can have been. */
  get stoppedCleanly(): boolean {
    return this.sent === this.startedBeforeFailure && this.unknown === 0;
  }

  /** Stops reading. Sends that are in flight are still awaited. */
  interrupt(reason: Error): void {
    this.halt.abort(reason);
  }

  async run(reader: LineReader, chunks: AsyncIterable<Buffer>): Promise<void> {
    let line: Line | undefined;
    try {
      for await (const lines of reader.read(chunks)) {
        for (line of lines) {
          this.signal.throwIfAborted();
          const message = this.toMessage(line);
          if (message) {
            checkMessage(message);
            if (this.started > 0 && (message.queue ?? -1) >= this.knownQueues) await this.checkQueue(message.queue!);
            this.start(line.number, message);
            // The first line is sent alone, so that a problem with the server, the topic or the flags is reported only
            // once.
            if (this.started === 1) await this.untilUnanswered(0);
            else if (this.started % SENDS_PER_CHECK === 0) await this.waitForRoom();
          }
          line = undefined;
        }
        await this.waitForRoom();
      }
    } catch (error) {
      this.fail(line?.number ?? reader.lineNumber, this.started, this.signal.aborted ? this.signal.reason : error);
    }
    await this.untilUnanswered(0);
  }

  /** What became of the lines around the failure, as sentences. */
  account(): string {
    const before = this.startedBeforeFailure;
    const after = this.sent - before;
    const sentBefore = `${counted(before, "message")} ${before === 1 ? "was" : "were"} sent before it`;
    if (this.stoppedCleanly) return `${sentBefore}, and none after.`;
    return (
      `${sentBefore}. Of those already on their way, ${formatCount(after)} were stored and ` +
      `${formatCount(this.unknown)} may have been. With --idempotency-key, sending a file again is safe.`
    );
  }

  private async checkQueue(queue: number): Promise<void> {
    this.sendGathered();
    this.knownQueues = await this.destination.countQueues();
    if (queue < this.knownQueues) return;
    throw new GantryError("INVALID_ARGUMENT", `the topic has no queue ${queue}.`, {
      hint: `Use 0 to ${this.knownQueues - 1}.`,
    });
  }

  private start(lineNumber: number, message: OutgoingMessage): void {
    this.gathered.lineNumbers.push(lineNumber);
    this.gathered.messages.push(message);
    this.started++;
    this.unanswered++;
  }

  private sendGathered(): void {
    const { lineNumbers, messages } = this.gathered;
    if (messages.length === 0) return;
    this.gathered = { lineNumbers: [], messages: [] };
    const startedBefore = this.started - messages.length;
    void this.destination.send(messages).then((results) => {
      results.forEach((result, place) => this.count(lineNumbers[place]!, startedBefore + place, result));
      this.answered(results.length);
    });
  }

  private count(lineNumber: number, startedBefore: number, result: Receipt | Error): void {
    if (result instanceof Error) {
      if (GantryError.from(result).outcomeUnknown) this.unknown++;
      return this.fail(lineNumber, startedBefore, result);
    }
    this.sent++;
    if (result.duplicate) this.duplicates++;
    this.destination.stored?.(lineNumber, result);
  }

  private fail(lineNumber: number, startedBefore: number, error: unknown): void {
    if (this.failure && this.failure.lineNumber <= lineNumber) return;
    this.failure = { lineNumber, error: error instanceof Error ? error : GantryError.from(error) };
    this.startedBeforeFailure = startedBefore;
    this.halt.abort(error);
  }

  private answered(count: number): void {
    this.unanswered -= count;
    if (!this.waiter || this.unanswered > this.waiter.unansweredMax) return;
    this.waiter.resume();
    this.waiter = undefined;
  }

  private async untilUnanswered(unansweredMax: number): Promise<void> {
    this.sendGathered();
    if (this.unanswered > unansweredMax) await new Promise<void>((resume) => (this.waiter = { unansweredMax, resume }));
  }

  private async waitForRoom(): Promise<void> {
    await this.untilUnanswered(UNANSWERED_MAX);
    await this.destination.waitForRoom();
  }
}

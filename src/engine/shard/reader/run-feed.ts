/**
 * The contract between the broker's reader and whatever consumes runs: a dispatcher, or a `Read` call.
 *
 * A consumer asks for a queue's runs from an offset, is handed them in one of its turns, and releases each when it has
 * sent it on. The reader decides what is read when, so that the broker's memory stays within one budget.
 */
import type { Run } from "../../state/records/run.js";

export interface RunRequest {
  readonly queue: number;
  readonly from: number;
  /** Exclusive. Leave it out for a scan of the queue; give it to read a few messages again, such as a retry. */
  readonly until?: number;
  /** For a scan: answers may leave the request open. With thousands of queues, that saves a new request for each run. */
  readonly mayStayOpen?: boolean;
}

/** The answer to one request. */
export interface RunSupply {
  /** The object that was passed to `request`. */
  readonly request: RunRequest;
  /**
   * In order. The first may start below `from`, and the last may end above `until`. Other consumers share these bytes,
   * which are never changed, and reused only as `RunConsumer.retainsBuffers` allows.
   */
  readonly runs: readonly Run[];
  /** Above `from`, and at most `until`. Offsets in `[from, next)` that no run has are removed or damaged. */
  readonly next: number;
  /** The request goes on from `next`. */
  readonly staysOpen?: boolean;
}

export interface RunConsumer {
  /** It calls `retainBuffer` for any bytes that it uses after releasing their run. Otherwise they are never reused. */
  readonly retainsBuffers?: boolean;
  /** It keeps runs ready for calls that have yet to come, so its answers and its share may be twice the usual size. */
  readonly readsAhead?: boolean;
  /**
   * The consumer's turn, with the answers that have come since its last. It should stop once `RunFeed.isTurnOver` is
   * set, and call `requestTurn` if work is left.
   */
  turn(supplies: readonly RunSupply[]): void;
  /**
   * Other consumers wait for memory, and this one has released nothing for a while. It must release every run now, and
   * cancel the requests that may stay open.
   */
  reclaim(): void;
  /** A read has failed, and the feed is closed. Without this method, such a failure stops the shard. */
  failed?(error: unknown): void;
}

/** One consumer's access to one topic. No method calls the consumer back before it returns. */
export interface RunFeed {
  /**
   * Asks for some runs, and is answered once unless it stays open. A request at the queue's committed end waits for
   * the queue to grow. Keep one scan request open for every queue that can move, however many there are: the reader
   * answers them in the order of the log, and only while this feed holds little. So release the runs of a queue that
   * cannot move.
   */
  request(request: RunRequest): void;
  /** Withdraws a request. One that may stay open can still have answers in the next turn, whose runs must be released. */
  cancel(request: RunRequest): void;
  /** Gives back one supplied run, once. */
  release(run: Run): void;
  /** Asks for a turn. It comes in a microtask, unless the broker has used up its slice of this event-loop turn. */
  requestTurn(): void;
  /** The turn has taken its time, or the responses that wait have filled their budget. Check it for each response. */
  readonly isTurnOver: boolean;
  /** How much it may hold before it is handed no more. */
  readonly shareBytes: number;
  /** Cancels every request, and releases every run. */
  close(): void;
}

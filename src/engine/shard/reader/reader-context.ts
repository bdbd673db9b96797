/** What a reader's scans and its look-ups in the Index share: how a read is admitted, and what is done with its runs. */
import { runEnd } from "../../state/records/run.js";
import type { Background } from "../background.js";
import type { Journal } from "../journal.js";
import type { RecordFinder } from "../record-finder.js";
import type { DeliveryBudget } from "./delivery-budget.js";
import type { LogScan } from "./log-scan.js";
import type { OpenQueue } from "./open-topic.js";
import type { Block, CachedRun } from "./run-cache.js";

export interface ReaderDeps {
  readonly budget: DeliveryBudget;
  readonly reader: RecordFinder;
  readonly journal: Journal;
  readonly background: Background;
}

export interface ReaderContext extends ReaderDeps {
  /** Gives the reader a turn. */
  readonly wake: () => void;
}

/** Runs a read once its bytes fit. */
export function admitRead(context: ReaderContext, bytes: number, work: () => Promise<void>): void {
  const { budget, background, journal, wake } = context;
  budget.admit(bytes, (): void => {
    // The budget must not be entered again from here, and must be refunded even if the shard has stopped.
    const done = Promise.resolve()
      .then(() => (journal.stopped ? undefined : work()))
      .finally((): void => {
        budget.refund(bytes);
        wake();
      });
    done.catch(() => undefined);
    background.run(() => done);
  });
}

/** Caches the runs of one read, and readies the tickets that wait for them. */
export function keepBlock(budget: DeliveryBudget, block: Block, scan?: LogScan): void {
  budget.add(block);
  for (const run of block.runs) offer(budget, run, scan);
  scan?.protect(block);
  budget.unpin(block, 1);
}

function offer(budget: DeliveryBudget, run: CachedRun, scan: LogScan | undefined): void {
  const queue = run.home as OpenQueue;
  const end = runEnd(run);
  const isWide = scan !== undefined && queue.topic.isWide;
  for (let ticket = queue.firstWaiting, next; ticket; ticket = next) {
    next = ticket.nextWaiting;
    if (ticket.from < run.firstOffset || ticket.from >= end) continue;
    if (!scan || ticket.isReread) ticket.feed.makeReady(ticket);
    else if (isWide && ticket.feed.takeAtOnce(ticket, run)) scan.carryOn(ticket);
    else scan.gather(ticket);
  }
  if (queue.overlaps(run)) budget.discard(run);
  else if (run.takersLeft > 0) queue.add(run);
}

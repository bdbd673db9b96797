import type { Clock, Timer } from "../model/clock.js";
import { GantryError } from "../model/errors.js";
import type { Logger } from "../model/logger.js";
import type { Shard } from "../shard/open-shard.js";

const REOPEN_MS_MIN = 100;
const REOPEN_MS_MAX = 5000;
/** A shard that ran this long has recovered, and its next failure starts the backoff afresh. */
const RECOVERED_MS = 30_000;

export interface ShardHostOptions {
  readonly id: number;
  readonly clock: Clock;
  readonly logger: Logger;
  open(onFailure: (error: GantryError) => void): Promise<Shard>;
  reconcile(shard: Shard): Promise<void>;
  /** `serving` has changed. */
  changed(): void;
}

/** One opening of a shard. */
interface Run {
  readonly shard: Promise<Shard>;
  failure?: GantryError;
}

/** Keeps one shard open: after a failure it is closed, and recovered from what the disk really holds. */
export class ShardHost {
  private readonly options: ShardHostOptions;
  private run: Run | undefined;
  private served: Shard | undefined;
  private lastFailure: GantryError | undefined;
  private servedSinceMs: number = 0;
  private backoffMs: number = REOPEN_MS_MIN;
  private timer: Timer | undefined;
  /** The closing or reopening under way. It never rejects. */
  private work: Promise<void> = Promise.resolve();
  private closed: boolean = false;

  constructor(options: ShardHostOptions) {
    this.options = options;
  }

  get serving(): boolean {
    return this.served !== undefined;
  }

  /** Throws while the shard is down. */
  get shard(): Shard {
    if (this.served) return this.served;
    const cause = this.lastFailure && !this.closed ? this.lastFailure : undefined;
    const reason = `Shard ${this.options.id} is ${cause ? `being reopened after a failure: ${cause.reason}` : "not open."}`;
    throw new GantryError("UNAVAILABLE", reason, { hint: cause?.hint || "Try again shortly.", retryable: true });
  }

  /** Recovers the shard. It takes no calls until `serve`. */
  open(): Promise<Shard> {
    const run: Run = {
      shard: Promise.resolve().then(() => this.options.open((error: GantryError): void => this.fail(run, error))),
    };
    this.run = run;
    return run.shard;
  }

  async serve(): Promise<void> {
    const run = this.run!;
    const shard = await run.shard;
    await this.options.reconcile(shard);
    if (run.failure) throw run.failure;
    if (this.closed) return;
    this.served = shard;
    this.servedSinceMs = this.options.clock.monotonicMs();
    this.options.changed();
  }

  /** For changes made while `serve` ran, which found the shard still down. */
  async catchUp(): Promise<void> {
    const { run, served } = this;
    if (!run || !served) return;
    await this.options.reconcile(served).catch((caught: unknown): void => this.fail(run, GantryError.from(caught)));
  }

  async close(): Promise<void> {
    this.closed = true;
    this.served = undefined;
    this.timer?.cancel();
    await this.work;
    await this.closeRun();
  }

  private fail(run: Run, error: GantryError): void {
    if (run.failure) return;
    run.failure = error;
    // Before the shard serves, whoever is opening it finds the failure.
    if (run !== this.run || !this.served) return;
    this.served = undefined;
    if (this.options.clock.monotonicMs() - this.servedSinceMs >= RECOVERED_MS) this.backoffMs = REOPEN_MS_MIN;
    this.lastFailure = error;
    this.options.changed();
    this.work = this.work.then((): Promise<void> => this.retryLater(error));
  }

  private async retryLater(error: GantryError): Promise<void> {
    const { id, clock, logger } = this.options;
    this.lastFailure = error;
    logger.error({ shard: id, err: error, retryInMs: this.backoffMs }, "A shard has failed and will be reopened");
    await this.closeRun().catch((err: unknown): void => logger.warn({ shard: id, err }, "A failed shard closed badly"));
    if (this.closed) return;
    this.timer = clock.after(this.backoffMs, (): void => void (this.work = this.reopen()));
    this.backoffMs = Math.min(2 * this.backoffMs, REOPEN_MS_MAX);
  }

  private async reopen(): Promise<void> {
    try {
      await this.open();
      await this.serve();
    } catch (caught) {
      return this.retryLater(GantryError.from(caught));
    }
    if (this.served) this.options.logger.info({ shard: this.options.id, epoch: this.served.epoch }, "A shard is back");
    await this.catchUp();
  }

  private async closeRun(): Promise<void> {
    const { run } = this;
    this.run = undefined;
    const shard = await run?.shard.catch((): undefined => undefined);
    await shard?.close();
  }
}

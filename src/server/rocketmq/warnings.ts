import type { Clock } from "../../common/util/clock.js";
import type { Logger } from "../../common/util/logger.js";

const INTERVAL_MS = 60_000;
/** The most warnings in one interval, so that callers cannot fill the log. */
const WARNINGS_MAX = 100;

/** Logs problems that a client library does not report to its application, once a minute for each text and host. */
export class Warnings {
  private logged: Set<string> = new Set();
  private sinceMs: number = -Infinity;

  constructor(
    private readonly logger: Logger,
    private readonly clock: Clock,
  ) {}

  /** `peer` is HOST:PORT. */
  warn(peer: string, text: string, details: object = {}): void {
    const nowMs = this.clock.monotonicMs();
    if (nowMs - this.sinceMs >= INTERVAL_MS) [this.logged, this.sinceMs] = [new Set(), nowMs];
    const key = `${peer.replace(/:\d+$/, "")} ${text}`;
    if (this.logged.has(key) || this.logged.size >= WARNINGS_MAX) return;
    this.logged.add(key);
    this.logger.warn({ peer, ...details }, text);
  }
}

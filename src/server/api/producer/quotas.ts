/**
 * Holds each principal's sends on one node to its quota. A send adds its size to the principal's debt, which shrinks at
 * the quota's rate. The next send, of any size, may go once the debt is paid. Waiting sends go in the order they came.
 */
import type { Quota } from "../../../../gen/gantry/v1/access_pb.js";
import type { Clock } from "../../../common/util/clock.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { Fifo } from "../../../common/util/fifo.js";
import { LIMITS } from "../../../common/model/limits.js";
import type { Principal } from "../access/access.js";
import { costOf } from "./send-budget.js";

/** A principal that has been quiet may send this much of its rate at once. */
const BURST_MS = 1000;
/** How soon waiting sends notice a changed quota, or that their caller has gone. */
const REVIEW_MS = 250;

export interface Demand {
  readonly messages: number;
  readonly bytes: number;
  /** The send is refused at once if it would have to wait longer than this. */
  readonly patienceMs: number;
  readonly abandoned?: () => boolean;
}

interface Waiter extends Demand {
  go(): void;
  fail(error: GantryError): void;
}

interface Amounts {
  messages: number;
  bytes: number;
}

interface Account {
  /** Sent, and not yet paid for by time. Negative for a burst that has been saved up. */
  readonly debt: Amounts;
  readonly queued: Amounts;
  readonly waiters: Fifo<Waiter>;
  paidAtMs: number;
}

const UNITS = ["messages", "bytes"] as const;

/** The rate per millisecond. Zero means no limit. */
function rateOf(quota: Quota | undefined, unit: keyof Amounts): number {
  return Number((unit === "messages" ? quota?.messagesPerSecond : quota?.bytesPerSecond) ?? 0) / 1000;
}

function overQuota(name: string, quota: Quota): GantryError {
  const rates = UNITS.filter((unit) => rateOf(quota, unit) > 0).map(
    (unit) => `${Math.round(rateOf(quota, unit) * 1000).toLocaleString("en-US")} ${unit}`,
  );
  return new GantryError(
    "BROKER_BUSY",
    `Principal ${quote(name)} is over its quota of ${rates.join(" and ")} a second.`,
    {
      hint: `Send more slowly, or raise it with: gantry principal quota ${name}`,
      retryable: true,
    },
  );
}

export class Quotas {
  private readonly accounts: Map<string, Account> = new Map();

  constructor(
    private readonly quotaOf: (name: string) => Quota | undefined,
    private readonly clock: Clock,
  ) {}

  /** Returns undefined if the send may go now, and otherwise a promise of its turn. Throws to refuse the send. */
  pace({ name }: Principal, demand: Demand): Promise<void> | undefined {
    const quota = this.quotaOf(name);
    const known = this.accounts.get(name);
    if (!quota && !known?.waiters.size) return undefined;
    const account = known ?? this.open(name);
    const { debt, queued, waiters } = account;
    const waitMs = this.payOff(account, quota, queued);
    if (waitMs === 0 && waiters.size === 0) return void add(debt, demand, 1);
    const heldBytes = costOf(queued.bytes, queued.messages) + costOf(0, 0) * waiters.size;
    if (quota && (waitMs > demand.patienceMs || heldBytes > LIMITS.quotaWaitingBytes)) throw overQuota(name, quota);
    add(queued, demand, 1);
    if (waiters.size === 0) this.reviewAfter(waitMs, name, account);
    return new Promise((go: () => void, fail: Waiter["fail"]): void => waiters.push({ ...demand, go, fail }));
  }

  private open(name: string): Account {
    for (const [other, { waiters }] of this.accounts) {
      if (waiters.size === 0 && !this.quotaOf(other)) this.accounts.delete(other);
    }
    const none = (): Amounts => ({ messages: 0, bytes: 0 });
    const account = { debt: none(), queued: none(), waiters: new Fifo<Waiter>(), paidAtMs: -Infinity };
    this.accounts.set(name, account);
    return account;
  }

  /** Pays off debt with the time that has passed, and returns how long the rest and `ahead` will take. */
  private payOff(account: Account, quota: Quota | undefined, ahead?: Amounts): number {
    const { debt } = account;
    const nowMs = this.clock.monotonicMs();
    let waitMs = 0;
    for (const unit of UNITS) {
      const rate = rateOf(quota, unit);
      debt[unit] = rate === 0 ? 0 : Math.max(debt[unit] - (nowMs - account.paidAtMs) * rate, -BURST_MS * rate);
      if (rate > 0) waitMs = Math.max(waitMs, (debt[unit] + (ahead?.[unit] ?? 0)) / rate);
    }
    account.paidAtMs = nowMs;
    return waitMs;
  }

  private reviewAfter(waitMs: number, name: string, account: Account): void {
    this.clock.after(Math.min(Math.ceil(waitMs), REVIEW_MS), (): void => {
      const { debt, queued, waiters } = account;
      for (let waiter = waiters.at(0); waiter; waiter = waiters.at(0)) {
        if (waiter.abandoned?.()) {
          waiter.fail(new GantryError("CANCELLED", "The call ended while it waited for its quota."));
        } else {
          const leftMs = this.payOff(account, this.quotaOf(name));
          if (leftMs > 0) return this.reviewAfter(leftMs, name, account);
          add(debt, waiter, 1);
          waiter.go();
        }
        add(queued, waiters.shift()!, -1);
      }
    });
  }
}

function add(sum: Amounts, { messages, bytes }: Demand, sign: 1 | -1): void {
  sum.messages += sign * messages;
  sum.bytes += sign * bytes;
}

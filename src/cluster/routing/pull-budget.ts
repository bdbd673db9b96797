import type { Amount, CreditHolder, CreditReport } from "../../common/model/shard-api.js";
import type { ResponseStream } from "./response-stream.js";

/** A shard in another process cannot see the stream's buffer fill, so this bounds what it adds to it. */
const REMOTE_CREDIT_BYTES_MAX = 2 * 1024 * 1024;
/** All of a node's pulls share this, but each of their remote shards gets at least the minimum. */
const ALL_REMOTE_CREDIT_BYTES = 64 * 1024 * 1024;
const REMOTE_CREDIT_BYTES_MIN = 16 * 1024;
/** Each holder's last message may overshoot its credit, so a small budget of bytes goes to one at a time. */
const PORTION_BYTES_MIN = 256 * 1024;

/** Counts the shards in other processes that one node's pulls have joined. */
export class RemoteShares {
  count: number = 0;

  get creditBytes(): number {
    const evenBytes = Math.floor(ALL_REMOTE_CREDIT_BYTES / this.count);
    return Math.max(REMOTE_CREDIT_BYTES_MIN, Math.min(evenBytes, REMOTE_CREDIT_BYTES_MAX));
  }
}

/** One shard's part of the budget. */
export class Share {
  holder: CreditHolder | undefined;
  isRemote: boolean = false;
  isStarted: boolean = false;
  /** Lent, and not yet reported as spent or given back. */
  messages: number = 0;
  bytes: number = 0;
  /** Leased, and not yet reported as ended. */
  leasedMessages: number = 0;
  leasedBytes: number = 0;
  /** It is kept supplied. One whose credit was recalled has to ask first. */
  active: boolean = true;
  /**
   * It gave everything back while a grant was on its way, which may be of messages or of bytes alone. It gets no more
   * until that is used or back too, or the two halves could chase each other for ever.
   */
  draining: boolean = false;
  /** Responses that would take the client past its bytes, and those behind them. */
  readonly waiting: CreditReport[] = [];

  constructor(readonly responses: ResponseStream) {}
}

/**
 * Lends one pull's budget to its shards. While there is enough, each holds a portion, and so delivers without asking.
 * Once one is starved, the others' unused credit is recalled, and the starved are served in turn.
 */
export class PullBudget {
  private readonly shares: Set<Share> = new Set();
  /** Those that have responses waiting. */
  private readonly heldBack: Set<Share> = new Set();
  /** In the order in which they asked. */
  protected readonly starved: Set<Share> = new Set();
  /** Neither lent nor leased. Bytes fall below 0 when a last message overshoots. */
  protected freeMessages: number;
  protected freeBytes: number;
  /** Of leases that the client has been sent. */
  private sentBytes: number = 0;
  private started: boolean = false;

  constructor(
    protected readonly max: Amount,
    private readonly responses: ResponseStream,
    private readonly remoteShares: RemoteShares,
  ) {
    this.freeMessages = max.messages;
    this.freeBytes = max.bytes;
    responses.onRoom((): void => this.lend());
  }

  addShare(responses: ResponseStream = this.responses): Share {
    const share = new Share(responses);
    this.shares.add(share);
    return share;
  }

  /** Takes back all that a shard was lent. Call `start` once the client has been told that its leases have ended. */
  removeShare(share: Share): void {
    this.shares.delete(share);
    this.heldBack.delete(share);
    this.starved.delete(share);
    for (const { leased, response } of share.waiting.splice(0)) {
      this.sentBytes += leased.bytes;
      share.responses.write(response);
    }
    this.freeMessages += share.messages + share.leasedMessages;
    this.freeBytes += share.bytes + share.leasedBytes;
    this.sentBytes -= share.leasedBytes;
  }

  /** Call it after shares have come or gone. Each has its holder by now. Even an empty grant starts its member. */
  start(shares: Iterable<Share> = this.shares): void {
    this.started = true;
    for (const share of this.heldBack) this.write(share);
    this.lend();
    for (const share of shares) {
      if (!share.isStarted && share.messages === 0) share.holder!.grant({ messages: 0, bytes: 0 });
      share.isStarted = true;
    }
  }

  report(share: Share, report: CreditReport): void {
    this.account(share, report);
    if (report.response.length > 0) share.waiting.push(report);
    this.write(share);
    if (report.refunded.bytes > 0) for (const other of this.heldBack) this.write(other);
    this.lend();
  }

  protected account(share: Share, report: CreditReport): void {
    const { leased, surrendered, refunded } = report;
    share.messages -= surrendered.messages;
    share.bytes -= surrendered.bytes;
    this.freeMessages += surrendered.messages - leased.messages + refunded.messages;
    this.freeBytes += surrendered.bytes - leased.bytes + refunded.bytes;
    this.sentBytes -= refunded.bytes;
    share.leasedMessages += leased.messages - refunded.messages;
    share.leasedBytes += leased.bytes - refunded.bytes;
    if (report.starved) {
      share.draining = share.messages > 0 || share.bytes > 0;
      if (!share.draining) this.starved.add(share);
    }
  }

  private write(share: Share): void {
    const { waiting } = share;
    for (let next = waiting[0]; next; next = waiting[0]) {
      const { leased, lastBytes, response } = next;
      const isOver = this.sentBytes > 0 && this.sentBytes + leased.bytes - lastBytes >= this.max.bytes;
      if (leased.messages > 0 && isOver) return void this.heldBack.add(share);
      waiting.shift();
      this.sentBytes += leased.bytes;
      share.responses.write(response);
    }
    if (this.heldBack.size > 0) this.heldBack.delete(share);
  }

  private lend(): void {
    if (!this.started) return;
    // A shard in another process cannot see that the client is silent, and would go on leasing to it.
    if (!this.responses.hasRoom()) return this.responses.silent ? this.recall() : undefined;
    this.lendToShares();
  }

  protected lendToShares(): void {
    for (const share of this.starved) {
      if (this.freeMessages <= 0 || this.freeBytes <= 0) return this.recall();
      this.starved.delete(share);
      share.active = true;
      this.topUp(share);
    }
    for (const share of this.shares) if (share.active && !share.draining) this.topUp(share);
  }

  private topUp(share: Share): void {
    let holders = 0;
    for (const other of this.shares) if (other.active || this.starved.has(other)) holders++;
    this.grant(share, Math.ceil(this.max.messages / holders), holders);
  }

  /** Fills the share's credit up to that many messages, and to its part of the bytes. */
  protected grant(share: Share, portionMessages: number, holders: number): void {
    let portionBytes = Math.min(this.max.bytes, Math.max(Math.ceil(this.max.bytes / holders), PORTION_BYTES_MIN));
    if (share.isRemote) {
      portionBytes = Math.min(portionBytes, this.remoteShares.creditBytes);
      // A grant costs a message on the network.
      if (share.messages > portionMessages / 2 && share.bytes > portionBytes / 2) return;
    }
    const messages = Math.max(0, Math.min(this.freeMessages, portionMessages - share.messages));
    const bytes = Math.max(0, Math.min(this.freeBytes, portionBytes - share.bytes));
    if (messages + bytes === 0 || share.messages + messages === 0 || share.bytes + bytes === 0) return;
    share.messages += messages;
    share.bytes += bytes;
    this.freeMessages -= messages;
    this.freeBytes -= bytes;
    share.holder!.grant({ messages, bytes });
  }

  protected recall(): void {
    for (const share of this.shares) {
      if (!share.active) continue;
      share.active = false;
      if (share.messages > 0 || share.bytes > 0) share.holder!.recall();
    }
  }
}

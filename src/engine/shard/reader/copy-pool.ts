/**
 * The part of a broker's budget that groups may fill with their own copies of messages that wait: behind a key, for a
 * retry, or in a queue that cannot move. Each group has an equal share, so one that is stuck takes nothing from another.
 */
const SHARE_BYTES = { min: 24 * 1024, max: 12 * 1024 * 1024 };

export class CopyAccount {
  bytes: number = 0;

  /** `overdrawn` is called when its share has shrunk below what it holds. */
  constructor(
    private readonly pool: CopyPool,
    readonly overdrawn: () => void,
  ) {}

  /** How much the account may hold. With very many groups, the minimum shares add up to more than the pool has. */
  get allowedBytes(): number {
    const { shareBytes, bytes, bytesMax } = this.pool;
    return Math.max(0, Math.min(shareBytes, this.bytes + bytesMax - bytes));
  }

  hold(bytes: number): void {
    this.pool.bytes += bytes - this.bytes;
    this.bytes = bytes;
  }

  close(): void {
    this.hold(0);
    this.pool.remove(this);
  }
}

export class CopyPool {
  bytes: number = 0;
  shareBytes: number = 0;
  private readonly accounts: Set<CopyAccount> = new Set();

  constructor(readonly bytesMax: number) {}

  open(overdrawn: () => void): CopyAccount {
    const account = new CopyAccount(this, overdrawn);
    this.accounts.add(account);
    this.divide();
    return account;
  }

  remove(account: CopyAccount): void {
    if (this.accounts.delete(account)) this.divide();
  }

  /** Shares change only when the number of groups doubles or halves, so that few joins look at all the others. */
  private divide(): void {
    const before = this.shareBytes;
    const parts = 2 ** Math.ceil(Math.log2(this.accounts.size));
    this.shareBytes = Math.max(SHARE_BYTES.min, Math.min(this.bytesMax / parts, SHARE_BYTES.max));
    if (this.shareBytes >= before) return;
    for (const account of this.accounts) if (account.bytes > this.shareBytes) account.overdrawn();
  }
}

import { atLimit } from "../../../model/at-limit.js";
import type { GantryError } from "../../../model/errors.js";

/** A call that holds no more than this, such as an acknowledgement, is never ended to make room. */
const SPARED_BYTES = 4096;

export interface HoldingCall {
  readonly connection: object;
  /** Whether ending the call would free its bytes. */
  readonly evictable: boolean;
  evict(refusal: (outcomeUnknown: boolean) => GantryError): void;
}

interface Account {
  bytes: number;
  readonly holders: Map<HoldingCall, number>;
}

/** Bytes that calls make the transport hold. Past a limit, the largest call of the largest connection is ended. */
export class HeldBytes {
  private readonly limits: { readonly perConnection: number; readonly inAll: number };
  private readonly accounts: Map<object, Account> = new Map();
  private bytes: number = 0;

  constructor(
    private readonly name: string,
    limits: HeldBytes["limits"],
  ) {
    this.limits = limits;
  }

  change(holder: HoldingCall, bytes: number): void {
    let account = this.accounts.get(holder.connection);
    if (!account) this.accounts.set(holder.connection, (account = { bytes: 0, holders: new Map() }));
    const held = (account.holders.get(holder) ?? 0) + bytes;
    account.holders.set(holder, held);
    account.bytes += bytes;
    this.bytes += bytes;
    if (bytes <= 0 || held <= SPARED_BYTES) return;
    const { perConnection, inAll } = this.limits;
    if (account.bytes > perConnection) this.evict(account, holder, `${this.name} of one connection`, perConnection);
    else if (this.bytes > inAll) this.evict(this.largest(account), holder, this.name, inAll);
  }

  release(holder: HoldingCall): void {
    const account = this.accounts.get(holder.connection);
    if (!account) return;
    const held = account.holders.get(holder) ?? 0;
    account.holders.delete(holder);
    account.bytes -= held;
    this.bytes -= held;
    if (account.holders.size === 0) this.accounts.delete(holder.connection);
  }

  private largest(largest: Account): Account {
    for (const account of this.accounts.values()) if (account.bytes > largest.bytes) largest = account;
    return largest;
  }

  private evict(account: Account, victim: HoldingCall, name: string, limit: number): void {
    let most = SPARED_BYTES;
    for (const [holder, held] of account.holders) if (held > most && holder.evictable) [victim, most] = [holder, held];
    this.release(victim);
    victim.evict((outcomeUnknown: boolean) =>
      atLimit(name, limit, "Make fewer or smaller calls at once.", outcomeUnknown),
    );
  }
}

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

/** What one call holds. Only `HeldBytes` changes `bytes`. */
export interface Holding {
  readonly call: HoldingCall;
  bytes: number;
}

interface Account {
  bytes: number;
  /** Only those past SPARED_BYTES. A Set keeps what was deleted from it alive until the next full collection. */
  readonly large: Set<Holding>;
}

/** Bytes that calls make the transport hold. Past a limit, the largest call of the largest connection is ended. */
export class HeldBytes {
  private readonly accounts: Map<object, Account> = new Map();
  private bytes: number = 0;

  constructor(
    private readonly name: string,
    private readonly limits: { readonly perConnection: number; readonly inAll: number },
  ) {}

  change(holding: Holding, bytes: number): void {
    if (bytes === 0) return;
    const { connection } = holding.call;
    let account = this.accounts.get(connection);
    if (!account) this.accounts.set(connection, (account = { bytes: 0, large: new Set() }));
    if (holding.bytes > SPARED_BYTES && bytes < 0) account.large.delete(holding);
    holding.bytes += bytes;
    account.bytes += bytes;
    this.bytes += bytes;
    if (account.bytes === 0) this.accounts.delete(connection);
    if (holding.bytes <= SPARED_BYTES) return;
    account.large.add(holding);
    if (bytes < 0) return;
    const { perConnection, inAll } = this.limits;
    if (account.bytes > perConnection) this.evict(account, holding, `${this.name} of one connection`, perConnection);
    else if (this.bytes > inAll) this.evict(this.largest(account), holding, this.name, inAll);
  }

  release(holding: Holding): void {
    this.change(holding, -holding.bytes);
  }

  private largest(largest: Account): Account {
    for (const account of this.accounts.values()) if (account.bytes > largest.bytes) largest = account;
    return largest;
  }

  private evict(account: Account, victim: Holding, name: string, limit: number): void {
    let most = SPARED_BYTES;
    for (const one of account.large) if (one.bytes > most && one.call.evictable) [victim, most] = [one, one.bytes];
    this.release(victim);
    victim.call.evict((outcomeUnknown: boolean) =>
      atLimit(name, limit, "Make fewer or smaller calls at once.", outcomeUnknown),
    );
  }
}

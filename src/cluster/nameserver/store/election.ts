import type { NameServerInfo } from "../metadata/metadata.js";
import type { Store } from "./store.js";

export interface ElectionListener {
  /** This name server is the active one. The store takes writes only for as long as that is so. */
  elected(store: Store): void;
  /** Follows each `elected`. Another may have been elected already. */
  deposed(): void;
  /** The name servers that run. */
  members(all: readonly NameServerInfo[]): void;
  /** The election could not be followed. The election keeps trying. */
  failed(error: unknown): void;
}

/** Chooses the one of several name servers that holds the brokers' sessions, runs failover and writes. */
export interface Election {
  start(listener: ElectionListener): void;
  /** Ends this term, if there is one, and becomes a candidate again. */
  resign(): void;
  /** Lets another take over at once. */
  close(): Promise<void>;
}

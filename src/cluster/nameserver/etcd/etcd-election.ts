/**
 * Elects the active name server: the one that creates the election key, until its lease ends. Timers only decide when a name
 * server stops trying: it is the store's fence that keeps a deposed one from writing.
 */
import { Compare_Target, type KeyValue } from "../../../../gen/etcd/etcd_pb.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { randomId } from "../../../common/model/ids.js";
import { PROTOCOL } from "../../../common/model/cluster/protocol.js";
import type { Election, ElectionListener } from "../store/election.js";
import type { NameServerInfo } from "../metadata/metadata.js";
import { EtcdStore } from "./etcd-store.js";
import { decodeValue, encodeValue } from "./etcd-values.js";
import { type Etcd, keysUnder, listKeys } from "./etcd.js";

/**
 * Equal to the time that brokers wait for a silent name server, so that they look for the next one just as it is
 * elected.
 */
const LEASE_SECONDS = 3;
const RENEW_MS = 500;

export interface EtcdElectionOptions {
  readonly etcd: Etcd;
  readonly prefix: string;
  /** Undefined for a command that needs the store to itself: it is no member, and deposes whoever is active. */
  readonly address: string | undefined;
  readonly clock: Clock;
}

export class EtcdElection implements Election {
  private readonly folder: string;
  private readonly activeKey: string;
  private listener!: ElectionListener;
  private lease: bigint | undefined;
  /** The election key's value in this name server's term. */
  private term: Buffer | undefined;
  private leaseEndsMs: number = 0;
  private expiry: Timer | undefined;
  private unwatch: (() => void) | undefined;
  /** The keys may have changed since they were listed. */
  private isStale: boolean = true;
  private wake: () => void = (): void => undefined;
  private closed: boolean = false;

  constructor(private readonly options: EtcdElectionOptions) {
    this.folder = `${options.prefix}/election`;
    this.activeKey = `${this.folder}/active`;
  }

  start(listener: ElectionListener): void {
    this.listener = listener;
    void this.run();
  }

  resign(): void {
    this.isStale = true;
    if (!this.term) return;
    this.term = undefined;
    this.listener.deposed();
  }

  async close(): Promise<void> {
    const { etcd } = this.options;
    this.closed = true;
    this.resign();
    this.expiry?.cancel();
    this.unwatch?.();
    this.wake();
    // If this fails, the lease runs out.
    if (this.lease !== undefined) await etcd.revoke(this.lease).catch((): void => undefined);
    etcd.close();
  }

  private async run(): Promise<void> {
    while (!this.closed) {
      try {
        await this.keepLease();
        if (this.isStale && !this.closed) await this.review();
        if (!this.isStale) await this.pause();
      } catch (caught) {
        this.isStale = true;
        if (!this.closed) this.listener.failed(caught);
        await this.pause();
      }
    }
  }

  private pause(): Promise<void> {
    return new Promise((resolve: () => void): void => {
      if (this.closed) return resolve();
      const timer = this.options.clock.after(RENEW_MS, resolve);
      this.wake = (): void => {
        timer.cancel();
        resolve();
      };
    });
  }

  private async keepLease(): Promise<void> {
    const { etcd, clock } = this.options;
    let askedMs = clock.monotonicMs();
    let state = this.lease === undefined ? undefined : await etcd.renew(this.lease);
    if (!state || state.seconds <= 0n) {
      this.resign();
      if (this.closed) return;
      askedMs = clock.monotonicMs();
      state = await etcd.grant(LEASE_SECONDS);
      this.lease = state.id;
    }
    this.expiry?.cancel();
    this.leaseEndsMs = askedMs + 1000 * Number(state.seconds);
    // A name server that is cut off from etcd must close the brokers' sessions, so that they find its successor.
    if (!this.closed) this.expiry = clock.after(this.leaseEndsMs - clock.monotonicMs(), (): void => this.resign());
  }

  /** Lists the keys and acts on them. The watch only says when to do that again, so no event can be missed. */
  private async review(): Promise<void> {
    const { etcd, address } = this.options;
    this.isStale = false;
    const { entries, revision } = await listKeys(etcd, keysUnder(this.folder));
    if (this.closed) return;
    const review = (): void => {
      this.isStale = true;
      this.wake();
    };
    this.unwatch ??= etcd.watch(keysUnder(this.folder), revision + 1n, {
      changed: review,
      ended: (): void => {
        this.unwatch = undefined;
        this.isStale = true;
      },
    });
    const active = entries.find(({ key }: KeyValue): boolean => key === this.activeKey);
    const members = entries.filter((entry: KeyValue): boolean => entry !== active);
    if (this.term && !(active && this.term.equals(active.value))) this.resign();
    this.listener.members(describeMembers(members, active));
    if (address !== undefined && !members.some(({ lease }: KeyValue): boolean => lease === this.lease))
      await this.put(`${this.folder}/members/${this.lease!.toString(16)}`, this.candidate(""), 0n);
    if (!this.term && (!active || active.lease === this.lease || address === undefined)) await this.campaign(active);
  }

  private async campaign(active: KeyValue | undefined): Promise<void> {
    const { etcd, prefix, clock } = this.options;
    const value = this.candidate(randomId());
    const won = await this.put(this.activeKey, value, active?.modRevision ?? 0n);
    if (!won || this.closed || clock.monotonicMs() >= this.leaseEndsMs) return void (this.isStale = true);
    this.term = value;
    const broken = (): void => void (this.term === value && this.resign());
    this.listener.elected(new EtcdStore(etcd, prefix, { key: this.activeKey, value, broken }));
  }

  private candidate(term: string): Buffer {
    const { address = "" } = this.options;
    return encodeValue({ case: "candidate", value: { address, protocol: PROTOCOL.newest, term } });
  }

  private async put(key: string, value: Buffer, seenRevision: bigint): Promise<boolean> {
    const { succeeded } = await this.options.etcd.transact({
      compare: [{ target: Compare_Target.MOD_REVISION, key, equals: { case: "modRevision", value: seenRevision } }],
      success: [{ kind: { case: "put", value: { key, value, lease: this.lease! } } }],
    });
    return succeeded;
  }
}

/** A restarted name server is listed once, although the lease of its previous process may not have expired. */
function describeMembers(members: readonly KeyValue[], active: KeyValue | undefined): NameServerInfo[] {
  const byAddress = new Map<string, NameServerInfo>();
  for (const member of [...members].sort((a: KeyValue, b: KeyValue) => Number(a.modRevision - b.modRevision))) {
    const { address, protocol } = decodeValue(member, "candidate");
    byAddress.set(address, { address, protocol, active: member.lease === active?.lease });
  }
  return [...byAddress.values()].sort((a: NameServerInfo, b: NameServerInfo) => (a.address < b.address ? -1 : 1));
}

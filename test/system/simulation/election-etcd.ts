// Stands in for etcd, so that the real election and the real store run on simulated time.
import { create } from "@bufbuild/protobuf";
import {
  type KeyValue,
  KeyValueSchema,
  LeaseStateSchema,
  type RangeRequest,
  RangeRequestSchema,
  RangeResponseSchema,
  type TxnRequest,
  TxnRequestSchema,
  TxnResponseSchema,
} from "../../../gen/etcd/etcd_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import type { Etcd } from "../../../src/cluster/nameserver/etcd/etcd.js";
import type { Process, World } from "./world.js";

const within = (key: string, range: { key: string; end: string }) =>
  range.end === "" ? key === range.key : key >= range.key && key < range.end;

export class SimulatedEtcd {
  readonly keys = new Map<string, KeyValue>();
  revision = 1n;
  /** Machines whose calls are held up. Those that are given up on may still arrive later. */
  readonly cutOff = new Set<string>();
  /** How often a transaction's answer is lost, so that it is sent again. */
  repeatChance = 0;
  repeats = 0;
  fenced = 0;
  private quorum = true;
  private readonly leases = new Map<bigint, { seconds: bigint; endsMs: number }>();
  private readonly watchers = new Set<(key: string) => void>();
  private readonly breakers = new Set<() => void>();
  private lastLease = 0n;

  constructor(private readonly world: World) {
    const expire = () => {
      for (const [id, { endsMs }] of this.leases) if (this.quorum && endsMs <= world.nowMs) this.revoke(id);
      world.after(500, expire);
    };
    expire();
  }

  /** A new leader of etcd starts every lease afresh. */
  setQuorum(quorum: boolean): void {
    this.quorum = quorum;
    for (const id of this.leases.keys()) this.renew(id);
    this.breakWatches();
  }

  breakWatches(): void {
    for (const end of [...this.breakers]) end();
  }

  revoke(id: bigint): void {
    this.leases.delete(id);
    this.revision++;
    for (const { key, lease } of [...this.keys.values()]) if (lease === id) this.write(key, undefined);
  }

  connect(machine: string, process: Process): Etcd {
    const { world } = this;
    const isReachable = () => this.quorum && !this.cutOff.has(machine);
    const call = <T>(run: () => T, patienceMs = 7000, repeatable = false) =>
      new Promise<T>((resolve, reject) => {
        const details = { retryable: true, outcomeUnknown: true };
        const timer = process.after(patienceMs, () => reject(new GantryError("UNAVAILABLE", "No etcd.", details)));
        const arrive = () => {
          if (!isReachable()) return void (world.chance(0.99) && world.after(100, arrive));
          try {
            const result = run();
            if (repeatable && world.chance(this.repeatChance)) {
              this.repeats++;
              return void world.after(world.between(0, 300), arrive);
            }
            process.schedule(world.latency(1), () => (timer.cancel(), resolve(result)));
          } catch (error) {
            process.schedule(world.latency(1), () => (timer.cancel(), reject(error)));
          }
        };
        world.after(world.latency(1), arrive);
      });
    return {
      range: (request) => call(() => this.range(create(RangeRequestSchema, request))),
      transact: (request) => call(() => this.transact(create(TxnRequestSchema, request)), 7000, true),
      grant: (seconds) =>
        call(() => {
          this.leases.set(++this.lastLease, { seconds: BigInt(seconds), endsMs: 0 });
          return this.renew(this.lastLease);
        }),
      renew: (id) => call(() => this.renew(id), 2000),
      revoke: (id) => call(() => this.revoke(id), 2000),
      watch: (range, startRevision, listener) => {
        const cancel = () => void (this.watchers.delete(changed), this.breakers.delete(end));
        const end = () => (cancel(), void process.schedule(world.latency(1), listener.ended));
        const changed = (key: string) => {
          if (!isReachable()) end();
          else if (within(key, range)) process.schedule(world.latency(1), listener.changed);
        };
        this.watchers.add(changed);
        this.breakers.add(end);
        // It keeps no history, as if every revision were compacted at once.
        if (startRevision <= this.revision) end();
        return cancel;
      },
      close: () => undefined,
    };
  }

  private renew(id: bigint) {
    const lease = this.leases.get(id);
    if (lease) lease.endsMs = this.world.nowMs + 1000 * Number(lease.seconds);
    return create(LeaseStateSchema, { id, seconds: lease?.seconds ?? 0n });
  }

  private range(request: RangeRequest) {
    const entries = [...this.keys.values()].filter(({ key }) => within(key, request));
    if (request.revision > 0n && entries.some(({ modRevision }) => modRevision > request.revision))
      throw new GantryError("UNAVAILABLE", "That revision has been compacted.", { retryable: true });
    return create(RangeResponseSchema, { header: { revision: this.revision }, entries });
  }

  private transact({ compare, success, failure }: TxnRequest) {
    const failed = compare.find(({ key, equals }) => {
      const entry = this.keys.get(key);
      if (equals.case === "value") return !entry || Buffer.compare(entry.value, equals.value) !== 0;
      return (entry?.modRevision ?? 0n) !== equals.value;
    });
    if (failed?.equals.case === "value") this.fenced++;
    if (!failed && success.length > 0) this.revision++;
    const outcomes = (failed ? failure : success).map(({ kind }) => {
      if (kind.case === "range") return { range: this.range(kind.value) };
      if (kind.case === "put") {
        const { key, value, lease } = kind.value;
        if (lease !== 0n && !this.leases.has(lease))
          throw new GantryError("UNAVAILABLE", "That lease has expired.", { retryable: true });
        this.write(key, create(KeyValueSchema, { key, value, lease, modRevision: this.revision }));
      } else for (const key of [...this.keys.keys()]) if (within(key, kind.value!)) this.write(key, undefined);
      return {};
    });
    return create(TxnResponseSchema, { header: { revision: this.revision }, succeeded: !failed, outcomes });
  }

  private write(key: string, entry: KeyValue | undefined): void {
    if (entry) this.keys.set(key, entry);
    else this.keys.delete(key);
    for (const watcher of [...this.watchers]) watcher(key);
  }
}

/**
 * Gives access to every shard of the cluster: directly if it is led here, and otherwise through one connection to its
 * leader. When a shard's leader, epoch or address changes, the old connection is closed and its calls fail.
 */
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import type { Clock, Timer } from "../../common/util/clock.js";
import { SILENCE_TICKS } from "../../common/model/cluster/cluster-timing.js";
import { GantryError, quote } from "../../common/model/errors.js";
import type { Logger } from "../../common/util/logger.js";
import type { SendOutcome } from "../../common/model/encoding/send-results.js";
import type { SendBatch, ShardApi } from "../../common/model/shard-api.js";
import type { NameServer } from "../nameserver/name-server.js";
import { requireShard, type ShardLookup } from "../routing/shard-lookup.js";
import { LeaderConnection } from "./forwarding/leader-connection.js";
import type { LocalShards } from "./local-shards.js";
import type { PeerCredentials, PeerPort } from "./peer-channel.js";
import { SendRetries } from "./forwarding/send-retries.js";
import { remoteShard } from "./forwarding/remote-shard.js";

/** Long enough for a failover, or for a new shard to open. */
const FAILOVER_WAIT_MS = 5000;
/** No other replica can take over, so a call only waits for the shard to reopen. */
const LONE_REPLICA_WAIT_MS = 1000;
/** A leader that has handed over has answered its calls, but the news may arrive ahead of the answers. */
const LAST_ANSWERS_MS = 2000;
const RETRY_MS_MIN = 5;
const RETRY_MS_MAX = 100;
/** Thousands of requests may wait for one shard, and news of its leader ends their pauses anyway. */
const LONG_RETRY_MS_MAX = 1000;
/** `live` goes stale while the name server is away, so a broker that is marked down is still dialled, briefly. */
const DOWN_DIAL_TICKS = 10;

export interface ClusterShardsOptions {
  readonly clusterId: string;
  /** The broker in this process, and its shards. A lone name server has neither. */
  readonly broker: string | undefined;
  readonly local: LocalShards | undefined;
  readonly directory: Pick<NameServer, "shard" | "shards" | "broker" | "watchCluster">;
  readonly credentials?: PeerCredentials;
  /** The worker that has this broker's replica of a shard, if that is another process. */
  readonly siblingWith?: ((shard: number) => PeerPort | undefined) | undefined;
  readonly clock: Clock;
  readonly logger: Logger;
}

/** A connection, and the leader that it was dialled for. */
interface Dialled {
  readonly connection: LeaderConnection;
  readonly leader: string;
  readonly epoch: number;
  readonly address: string;
}

function unavailable(reason: string, hint: string, outcomeUnknown: boolean = false): GantryError {
  return new GantryError("UNAVAILABLE", reason, { hint, retryable: true, outcomeUnknown });
}

function shuttingDown(outcomeUnknown: boolean): GantryError {
  return unavailable(
    "The server is shutting down.",
    "Try again when it is back, or at another broker.",
    outcomeUnknown,
  );
}

export class ClusterShards implements ShardLookup {
  private readonly remotes: Map<number, ShardApi> = new Map();
  private readonly connections: Map<number, Dialled> = new Map();
  /** Connections to former leaders, kept open for their last answers. */
  private readonly retired: Map<LeaderConnection, Timer> = new Map();
  private readonly sends: Map<number, SendRetries> = new Map();
  /** Ends the pauses of calls that wait for a shard. */
  private readonly sleepers: Set<() => void> = new Set();
  private readonly unwatch: readonly ((() => void) | undefined)[];
  private closed: boolean = false;

  constructor(private readonly options: ClusterShardsOptions) {
    this.unwatch = [
      options.directory.watchCluster((): void => this.review()),
      options.local?.watch((): void => this.wake()),
    ];
  }

  shardIds(): readonly number[] {
    return this.options.directory.shards().map(({ id }: ShardRecord): number => id);
  }

  shard(id: number): ShardApi | undefined {
    const { directory, broker, local, siblingWith } = this.options;
    const record = directory.shard(id);
    if (!record) return undefined;
    if (record.leader === broker && !siblingWith?.(id)) {
      const shard = local?.shard(id);
      if (shard) return shard;
      throw unavailable(`Shard ${id} is not ready.`, "Try again shortly.");
    }
    if (!this.remotes.has(id))
      this.remotes.set(
        id,
        remoteShard(id, (): LeaderConnection => this.connectionTo(id)),
      );
    return this.remotes.get(id);
  }

  standIns(ids: readonly number[]): ReadonlyMap<number, number> | undefined {
    const { directory, broker, siblingWith } = this.options;
    if (!siblingWith) return undefined;
    const led = ids.filter((id: number): boolean => directory.shard(id)?.leader === broker);
    const own = led.filter((id: number): boolean => !siblingWith(id));
    if (own.length === 0) return undefined;
    return new Map(led.filter(siblingWith).map((id: number, at: number) => [id, own[at % own.length]!]));
  }

  replicaReader(id: number, topic: TopicDefinition): Pick<ShardApi, "read"> | undefined {
    return this.options.local?.replicaReader(id, topic);
  }

  sendWithRetries(id: number, batch: SendBatch): Promise<SendOutcome[]> {
    const { directory, clock } = this.options;
    const send = (part: SendBatch): Promise<SendOutcome[]> => requireShard(this, id).send(part);
    let sends = this.sends.get(id);
    if ((directory.shard(id)?.replicas.length ?? 1) === 1 && (sends?.isIdle ?? true)) return send(batch);
    const leaderEpoch = (): string => `${directory.shard(id)?.leader} ${directory.shard(id)?.epoch}`;
    const waitLimitMs = (): number => (this.closed ? 0 : this.waitLimitMs(id));
    if (!sends) this.sends.set(id, (sends = new SendRetries({ clock, leaderEpoch, waitLimitMs, send })));
    return sends.send(batch);
  }

  async retry<T>(id: number, call: (shard: ShardApi) => Promise<T>, untilMs?: number): Promise<T> {
    const { clock } = this.options;
    const deadlineMs = untilMs ?? clock.monotonicMs() + this.waitLimitMs(id);
    const pauseMsMax = untilMs === undefined ? RETRY_MS_MAX : LONG_RETRY_MS_MAX;
    for (let pauseMs = RETRY_MS_MIN; ; pauseMs = Math.min(2 * pauseMs, pauseMsMax)) {
      try {
        return await call(requireShard(this, id));
      } catch (caught) {
        const { code } = GantryError.from(caught);
        const mayPass = code === "UNAVAILABLE" || code === "NOT_LEADER";
        if (!mayPass || this.closed || clock.monotonicMs() >= deadlineMs) throw caught;
      }
      await this.sleep(pauseMs);
    }
  }

  /** Forwarded calls fail. Leaders are told that this node's members have stopped, and were not lost. */
  close(): void {
    this.closed = true;
    for (const unwatch of this.unwatch) unwatch?.();
    for (const { connection } of this.connections.values()) connection.close(shuttingDown(true));
    this.connections.clear();
    for (const [connection, timer] of this.retired) {
      timer.cancel();
      connection.close(shuttingDown(true));
    }
    this.wake();
  }

  private waitLimitMs(id: number): number {
    const { directory } = this.options;
    const record = directory.shard(id);
    if (!record || record.replicas.length > 1) return FAILOVER_WAIT_MS;
    if (!directory.broker(record.leader)?.live) return 0;
    return record.epoch === 0 ? FAILOVER_WAIT_MS : LONE_REPLICA_WAIT_MS;
  }

  private sleep(delayMs: number): Promise<void> {
    return new Promise((resolve: () => void): void => {
      const wake = (): void => {
        timer.cancel();
        this.sleepers.delete(wake);
        resolve();
      };
      const timer = this.options.clock.after(delayMs, wake);
      this.sleepers.add(wake);
    });
  }

  private wake(): void {
    for (const wake of [...this.sleepers]) wake();
  }

  private review(): void {
    for (const id of [...this.connections.keys()]) this.currentConnection(id);
    this.wake();
  }

  /** Closes a connection whose leader has been replaced. The old leader may be frozen, so calls must not wait for it. */
  private currentConnection(id: number): LeaderConnection | undefined {
    const { directory } = this.options;
    const dialled = this.connections.get(id);
    if (!dialled) return undefined;
    const { connection, leader, epoch, address } = dialled;
    const record = directory.shard(id);
    const isCurrent =
      record?.leader === leader && record.epoch === epoch && directory.broker(leader)?.address === address;
    if (isCurrent && !connection.closed) return connection;
    this.connections.delete(id);
    const reason = `Shard ${id} changed its leader while broker ${quote(leader)} had the call.`;
    const close = (): void => {
      this.retired.delete(connection);
      connection.close(
        new GantryError("NOT_LEADER", reason, { hint: "Try again.", retryable: true, outcomeUnknown: true }),
      );
    };
    if (record?.handedOver && !connection.closed)
      this.retired.set(connection, this.options.clock.after(LAST_ANSWERS_MS, close));
    else close();
    return undefined;
  }

  private connectionTo(id: number): LeaderConnection {
    const { directory, clusterId, clock } = this.options;
    if (this.closed) throw shuttingDown(false);
    const current = this.currentConnection(id);
    if (current) return current;
    const record = directory.shard(id);
    const broker = record && directory.broker(record.leader);
    if (!broker)
      throw unavailable(`Shard ${id} has no leader.`, "See which brokers are down with: gantry cluster status");
    const { name, address, live } = broker;
    const sibling = name === this.options.broker ? this.options.siblingWith?.(id) : undefined;
    const connection = new LeaderConnection({
      hello: { clusterId, shard: id, broker: name, address: sibling?.address ?? address },
      credentials: (sibling ?? this.options).credentials,
      clock,
      dialTicks: live ? SILENCE_TICKS : DOWN_DIAL_TICKS,
      explain: (cause: GantryError, wasWelcomed: boolean): GantryError =>
        sibling
          ? unavailable(`The worker that has shard ${id} is not answering.`, "Try again shortly.", cause.outcomeUnknown)
          : this.explain(record, address, cause, wasWelcomed),
    });
    this.connections.set(id, { connection, leader: name, epoch: record.epoch, address });
    return connection;
  }

  private explain(
    { id, leader, replicas }: ShardRecord,
    address: string,
    cause: GantryError,
    wasWelcomed: boolean,
  ): GantryError {
    const { directory, logger } = this.options;
    logger.debug({ shard: id, leader, address, cause: cause.reason }, "A shard's leader cannot be reached");
    const isOnlyReplica = replicas.length === 1;
    const isDown = !directory.broker(leader)?.live;
    const state = isDown ? "is down" : wasWelcomed ? "has gone away" : "cannot be reached";
    const role = isOnlyReplica ? "holds the only replica of" : "leads";
    const reason = `Broker ${quote(leader)} at ${address}, which ${role} shard ${id}, ${state}. ${cause.reason}`;
    const remedy = isOnlyReplica ? "Try again once it is back" : "Try again shortly, as another broker may take over";
    const check =
      isDown || wasWelcomed
        ? "see which brokers are down with: gantry cluster status"
        : "if it is running, give it an address that other nodes can reach, with --advertise HOST:PORT.";
    return unavailable(reason, `${remedy}; ${check}`, cause.outcomeUnknown);
  }
}

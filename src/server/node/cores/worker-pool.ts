/**
 * The workers of a broker with several cores. To the cluster they are one broker: the pool has its only session, and
 * reports for all of them. Which worker has a shard is decided here and stored nowhere, so the number of workers can
 * change between starts.
 *
 * A shard's folder has one user at a time: a shard never changes its worker, and a worker is replaced only once it has
 * exited.
 */
import type { Socket } from "node:net";
import { isDeepStrictEqual } from "node:util";
import type { CopyReport } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { ShardRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { NameServer } from "../../../cluster/nameserver/name-server.js";
import { type Catalog, isClusterKey } from "../../../cluster/nameserver/store/catalog.js";
import type { StoreChange } from "../../../cluster/nameserver/store/store.js";
import { startTicking } from "../../../common/model/cluster/cluster-timing.js";
import type { Listener } from "../../../common/rpc/server/listener.js";
import { type Clock, type Timer, sleep } from "../../../common/util/clock.js";
import type { Logger } from "../../../common/util/logger.js";
import type { DirectoryLock } from "../../../engine/log/disk/directory-lock.js";
import type { HeldDefinitions } from "../../../engine/shard/shard-engine.js";
import type { MetricLines } from "../../http/exposition.js";
import type { Monitor } from "../monitor.js";
import type { ReplicaHost, SharedMetadata } from "../roles/roles.js";
import { type BrokerState, PRIVATE_PORT, type SupervisorCalls, type WorkerSetup } from "./protocol.js";
import { WorkerProcess } from "./worker-process.js";

const REPLACE_MS = { min: 50, max: 5000 };
/** A worker that ran this long has recovered, so its next end restarts the backoff. */
const RECOVERED_MS = 10_000;
/** A worker that is silent for this long is killed. */
const HUNG_TICKS = 200;
/** How long one worker's call waits for the others. */
const SIBLING_WAIT_MS = { change: 1000, metrics: 5000 };

export interface PoolOptions {
  readonly name: string;
  readonly setups: readonly WorkerSetup[];
  /** By flag. */
  readonly publicPorts: ReadonlyMap<string, Listener>;
  /** One for each worker. */
  readonly privatePorts: readonly Listener[];
  /** Gives all public connections to the first worker. */
  readonly oneFront: boolean;
  readonly lock: DirectoryLock;
  readonly metadata: SharedMetadata;
  readonly nameServer: NameServer;
  readonly monitor: Monitor | undefined;
  readonly clock: Clock;
  readonly logger: Logger;
}

export class WorkerPool implements ReplicaHost {
  /** Rejects if a worker cannot start. */
  private readonly booted: Promise<unknown>;
  private readonly workers: WorkerProcess[] = [];
  private readonly owners: Map<number, number> = new Map();
  /** For each public port, the worker that is next in turn. */
  private readonly turns: Map<string, number> = new Map();
  private readonly watchers: Set<() => void> = new Set();
  private readonly ticker: Timer;
  private state: BrokerState | undefined;
  private starting: Promise<void> | undefined;
  private closing: Promise<void> | undefined;

  constructor(private readonly options: PoolOptions) {
    const { metadata, setups, clock } = options;
    this.assignShards();
    metadata.follower = {
      applied: (writes: StoreChange["writes"], revision: number): void => {
        if ([...writes.keys()].some(isClusterKey)) this.assignShards();
        for (const { ipc } of this.workers) ipc.tell("apply", writes, revision);
      },
      adopted: (catalog: Catalog): void => {
        this.assignShards();
        this.shareState();
        for (const { ipc } of this.workers) ipc.tell("adopt", catalog.entries(), catalog.revision);
      },
    };
    this.booted = Promise.all(setups.map((setup: WorkerSetup): Promise<void> => this.launch(setup)));
    this.booted.catch((): void => undefined);
    this.ticker = startTicking(clock, (): void => this.tick());
  }

  async openLoneShards(): Promise<HeldDefinitions> {
    await this.booted;
    const held = await Promise.all(this.workers.map(({ ipc }) => ipc.ask("openLoneShards")));
    return { topics: held.flatMap(({ topics }) => topics), groups: held.flatMap(({ groups }) => groups) };
  }

  start(): void {
    this.starting = this.booted.then(async (): Promise<void> => {
      await Promise.all(this.workers.map(({ ipc }) => ipc.ask("start")));
      for (const setup of this.options.setups) void this.keepRunning(setup);
    });
    this.starting.catch((): void => undefined);
  }

  /** Resolves once every worker takes connections. */
  async started(): Promise<void> {
    await this.starting;
  }

  async loneShardsServe(): Promise<void> {
    await this.starting;
    await Promise.all(this.workers.map(({ ipc }) => ipc.ask("loneShardsServe")));
  }

  /** The replicas of a worker that has ended or hangs are left out, so the name server fails their shards over. */
  reports(): CopyReport[] {
    return this.workers.flatMap(({ isAnswering, status }): CopyReport[] => (isAnswering ? status!.reports : []));
  }

  watch(changed: () => void): () => void {
    this.watchers.add(changed);
    return (): void => void this.watchers.delete(changed);
  }

  /** Each worker hands its shards over, finishes its calls and syncs. */
  close(): Promise<void> {
    const stop = async (worker: WorkerProcess): Promise<void> => {
      try {
        if (worker.isAnswering) await worker.ipc.ask("stop");
      } finally {
        worker.kill();
        await worker.ended;
      }
    };
    return (this.closing ??= (async (): Promise<void> => {
      const stops = this.workers.map(stop);
      await Promise.allSettled(stops);
      this.ticker.cancel();
      await Promise.all(stops);
    })());
  }

  private launch(setup: WorkerSetup): Promise<void> {
    const { lock, metadata, nameServer, logger } = this.options;
    const worker = (this.workers[setup.index] = new WorkerProcess(lock, logger));
    const calls: SupervisorCalls = {
      report: (reports: CopyReport[], serving: boolean): void => this.takeReport(worker, reports, serving),
      swap: (change: StoreChange): Promise<boolean> => this.swap(change),
      reports: (): Promise<CopyReport[]> => nameServer.reports(),
      measureProcesses: (): Promise<MetricLines[]> => this.measureProcesses(),
    };
    worker.ipc.serve(calls, (): Logger => logger);
    for (const [shard, owner] of this.owners) worker.ipc.tell("assign", shard, owner);
    worker.ipc.tell("adopt", metadata.catalog.entries(), metadata.catalog.revision);
    if (this.state) worker.ipc.tell("update", this.state);
    logger.info({ worker: setup.index, workerPid: worker.pid }, "Started a worker");
    return worker.ipc.ask("boot", setup);
  }

  private async keepRunning(setup: WorkerSetup): Promise<void> {
    const { clock, logger } = this.options;
    const { index } = setup;
    for (let pauseMs = REPLACE_MS.min; ; pauseMs = Math.min(2 * pauseMs, REPLACE_MS.max)) {
      const startedMs = clock.monotonicMs();
      const how = await this.workers[index]!.ended;
      if (this.closing) return;
      logger.error({ worker: index, how }, "A worker has ended, and will be replaced");
      this.changed();
      if (clock.monotonicMs() - startedMs >= RECOVERED_MS) pauseMs = REPLACE_MS.min;
      await sleep(clock, pauseMs);
      if (this.closing) return;
      await this.launch(setup)
        .then((): Promise<void> => this.workers[index]!.ipc.ask("start"))
        .catch((err: unknown): void => {
          if (!this.closing) logger.error({ worker: index, err }, "A worker could not start");
          this.workers[index]!.kill();
        });
    }
  }

  /** Gives each new replica to the worker that has fewest. Those that the broker leads are spread evenly too. */
  private assignShards(): void {
    const { name, nameServer, setups } = this.options;
    const held = nameServer.shards().filter(({ replicas, former }) => [...replicas, ...former].includes(name));
    const leads = ({ leader }: ShardRecord): number => Number(leader === name);
    for (const shard of held.filter(({ id }) => !this.owners.has(id)).sort((a, b) => leads(b) - leads(a))) {
      const loads = setups.map(({ index }: WorkerSetup) => {
        const own = held.filter(({ id }: ShardRecord): boolean => this.owners.get(id) === index);
        return { index, replicas: own.length, rivals: leads(shard) && own.filter(leads).length };
      });
      const { index } = loads.sort((a, b): number => a.rivals - b.rivals || a.replicas - b.replicas)[0]!;
      this.owners.set(shard.id, index);
      for (const { ipc } of this.workers) ipc.tell("assign", shard.id, index);
    }
  }

  private takeReport(worker: WorkerProcess, reports: CopyReport[], serving: boolean): void {
    const roles = (status: WorkerProcess["status"]): unknown =>
      status?.reports.map(({ shard, epoch, fitness, serving, leaving }) => [shard, epoch, fitness, serving, leaving]);
    const before = worker.isAnswering ? worker.status : undefined;
    worker.status = { reports, serving };
    worker.silentTicks = 0;
    if (!isDeepStrictEqual(roles(before), roles(worker.status))) this.changed();
    this.passConnections();
  }

  private changed(): void {
    this.shareState();
    for (const watcher of [...this.watchers]) watcher();
  }

  private shareState(): void {
    const { metadata } = this.options;
    const serving = this.workers.every(({ isAnswering, status }): boolean => isAnswering && status!.serving);
    const state = { serving, isStale: metadata.isStale(), nameServers: metadata.nameServers };
    if (isDeepStrictEqual(state, this.state)) return;
    this.state = state;
    for (const { ipc } of this.workers) ipc.tell("update", state);
  }

  /** Only accepting a connection takes this thread. Its bytes go straight to the worker. */
  private passConnections(): void {
    const { publicPorts, privatePorts, oneFront } = this.options;
    privatePorts.forEach((listener: Listener, index: number): void =>
      listener.divert((socket: Socket): boolean => this.workers[index]!.take(PRIVATE_PORT, socket)),
    );
    for (const [port, listener] of publicPorts) {
      listener.divert((socket: Socket): boolean => {
        // The supervisor answers the probes of a broker that is stopping.
        if (this.closing && port === "--http") return false;
        const count = oneFront ? 1 : this.workers.length;
        for (let tries = 0; tries < count; tries++) {
          const turn = this.turns.get(port) ?? 0;
          this.turns.set(port, (turn + 1) % count);
          if (this.workers[turn]!.take(port, socket)) return true;
        }
        return false;
      });
    }
  }

  /** A new topic must be known at whichever worker is called next. A failover does not wait. */
  private async swap(change: StoreChange): Promise<boolean> {
    const swapped = await this.options.metadata.swap(change);
    if (swapped && ![...change.writes.keys()].every(isClusterKey))
      await this.askEach(({ ipc }) => ipc.ask("ping"), SIBLING_WAIT_MS.change);
    return swapped;
  }

  private async measureProcesses(): Promise<MetricLines[]> {
    const parts = await this.askEach(({ ipc }) => ipc.ask("measure"), SIBLING_WAIT_MS.metrics);
    return [await this.options.monitor!.measure("supervisor"), ...parts];
  }

  /** The answers that come in time. */
  private async askEach<Answer>(ask: (worker: WorkerProcess) => Promise<Answer>, waitMs: number): Promise<Answer[]> {
    let timer: Timer | undefined;
    const late = new Promise<never>((_, reject): void => void (timer = this.options.clock.after(waitMs, reject)));
    const asked = this.workers.filter(({ isAnswering }) => isAnswering).map((one) => Promise.race([ask(one), late]));
    const outcomes = await Promise.allSettled(asked);
    timer!.cancel();
    return outcomes.flatMap((outcome): Answer[] => (outcome.status === "fulfilled" ? [outcome.value] : []));
  }

  private tick(): void {
    for (const [index, worker] of this.workers.entries()) {
      if (!worker.status || ++worker.silentTicks !== HUNG_TICKS || worker.hasEnded) continue;
      this.options.logger.error({ worker: index }, "A worker hangs, and is killed");
      worker.kill();
    }
    this.shareState();
  }
}

/**
 * The active name server's view of the brokers. A broker is live while it has a session, and for a short grace period
 * without one. On each tick the registry asks `placement/` what should change, and stores that. Time is counted in
 * ticks, so a frozen name server blames no broker for its own pause. If any broker has seen newer metadata than the
 * store has, the registry changes nothing more. Nor does it place anything once its process has begun to stop: it is
 * about to close its port, and would take every broker for lost.
 */
import type {
  CopyReport,
  Registration,
  SessionRequest,
  SessionRequestSchema,
  SessionResponseSchema,
} from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import {
  HEARTBEAT_TICKS,
  REDIAL_TICKS,
  SILENCE_TICKS,
  startTicking,
} from "../../../common/model/cluster/cluster-timing.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Link, LinkListener } from "../../../common/model/cluster/network.js";
import { checkProtocol } from "../../../common/model/cluster/protocol.js";
import { checkBroker, checkStandby } from "./admission.js";
import { BrokerSession } from "./broker-session.js";
import type { Catalog, Item } from "../store/catalog.js";
import { nextChanges } from "../placement/failover.js";
import { formatRefusal, mayRaiseFormat, raiseFormat } from "../metadata/format-upgrade.js";
import type { Decision } from "../metadata/metadata.js";
import { recordReplicaCount, replicaCount } from "../placement/replica-count.js";
import { admitBroker, metadataBehind } from "../placement/shard-records.js";
import { Uptime } from "./uptime.js";
import { storeBehind, type StoreChange, WRITES_PER_CHANGE_MAX } from "../store/store.js";
import type { Mirrors, StoredMetadata } from "../metadata/stored-metadata.js";
import type { BrokerLiveness } from "../placement/cluster-snapshot.js";

/** After a start, each broker that registers extends the wait for the others to at least this long. */
const ARRIVAL_TICKS = SILENCE_TICKS / 2;
/**
 * The wait for the first broker. While none has registered, the fault is probably the name server's or the network's.
 */
const FIRST_ARRIVAL_TICKS = 3 * SILENCE_TICKS;
/** A change of definitions waits this long, at most, for a broker to apply it. */
const MIRROR_WAIT_TICKS = 3 * HEARTBEAT_TICKS;

export interface RegistryOptions {
  readonly metadata: StoredMetadata;
  /** How many replicas a shard should have. Default: what the cluster had. */
  readonly replicas: number | undefined;
  readonly clock: Clock;
  readonly logger: Logger;
  isStopping(): boolean;
  /** The broker in the name server's own process, which needs no session. */
  readonly local?: { readonly name: string; reports(): CopyReport[] } | undefined;
  /** Notes in the name server's data directory, if it has one, that the format version is about to rise. */
  readonly markDirectory?: () => Promise<void>;
}

/** No broker's name has a space. */
function sessionName({ broker, standby }: Registration): string {
  return standby === "" ? (broker?.name ?? "") : `at ${standby}`;
}

function callerOf({ broker, standby }: Registration): string {
  return standby === "" ? `broker ${quote(broker?.name ?? "")}` : `the name server at ${quote(standby)}`;
}

/** Holds the brokers' sessions, watches their health, and acts on it. */
export class Registry implements Mirrors, BrokerLiveness {
  private readonly replicas: number;
  private readonly sessions: Map<string, BrokerSession> = new Map();
  /** For brokers without a session: the ticks left in which they still count as live. */
  private readonly grace: Map<string, number> = new Map();
  /** The brokers that were live at the start, and have not registered since. */
  private readonly expected: Set<string> = new Set();
  private hasArrival: boolean = false;
  private readonly idle: Map<number, { leader: string; ticks: number }> = new Map();
  private readonly uptime: Uptime = new Uptime();
  private localReports: Map<number, CopyReport> = new Map();
  private mirrorWaits: { sent: Map<BrokerSession, number>; ticksLeft: number; done: () => void }[] = [];
  /** By log message, the reason of its last failure since a change was stored. */
  private readonly failures: Map<string, string> = new Map();
  private ticker: Timer | undefined;
  private ticks: number = 0;
  private applyingPlacement: boolean = false;
  private raising: boolean = false;
  private closed: boolean = false;

  constructor(private readonly options: RegistryOptions) {
    this.replicas = replicaCount(options.metadata.catalog, options.replicas);
    options.metadata.mirrors = this;
    // Brokers that were live may have kept serving, and need time to find the name server again.
    for (const { name, live } of options.metadata.catalog.brokers.values()) {
      if (name === options.local?.name) continue;
      if (live) {
        this.expected.add(name);
        this.grace.set(name, options.local ? SILENCE_TICKS : FIRST_ARRIVAL_TICKS);
      }
      this.watch();
    }
  }

  accept(link: Link<typeof SessionResponseSchema>): LinkListener<typeof SessionRequestSchema> {
    let name = "";
    let session: BrokerSession | undefined;
    return {
      message: ({ step }: SessionRequest): void => {
        if (step.case === "registration" && !session) {
          name = sessionName(step.value);
          session = this.register(link, name, step.value);
        }
        if (!session || this.sessions.get(name) !== session) return;
        session.silentTicks = 0;
        if (step.case === "swap") session.answer(step.value, (change) => this.options.metadata.swap(change));
        else if (step.case === "askReports")
          link.send({ step: { case: "reports", value: { number: step.value, reports: this.reports() } } });
        else if (step.case === "heartbeat") {
          this.checkStoreIsCurrent(step.value.reports);
          session.onHeartbeat(step.value);
          this.reviewUnchecked();
          this.reviewMirrorWaits();
        }
      },
      closed: (): void => {
        if (session && this.sessions.get(name) === session) this.drop(name, REDIAL_TICKS);
      },
    };
  }

  reports(): CopyReport[] {
    const remote = [...this.sessions.values()].flatMap(({ reports }) => [...reports.values()]);
    return [...(this.options.local?.reports() ?? []), ...remote];
  }

  isLive(broker: string): boolean {
    return broker === this.options.local?.name || this.sessions.has(broker) || this.grace.has(broker);
  }

  report(broker: string, shard: number): CopyReport | undefined {
    return (broker === this.options.local?.name ? this.localReports : this.sessions.get(broker)?.reports)?.get(shard);
  }

  steadyTicks(broker: string): number {
    return this.uptime.ticksOf(broker, this.isLive(broker));
  }

  idleTicks(shard: number): number {
    return this.idle.get(shard)?.ticks ?? 0;
  }

  isChecked(shard: number): boolean {
    return !this.options.metadata.unchecked.has(shard);
  }

  push(writes: StoreChange["writes"], revision: number): void {
    this.failures.clear();
    for (const session of this.sessions.values()) session.push(writes, revision);
  }

  caughtUp(): Promise<void> {
    const sent = new Map([...this.sessions.values()].map((session) => [session, session.changesSent]));
    return new Promise((done: () => void): void => {
      this.mirrorWaits.push({ sent, ticksLeft: MIRROR_WAIT_TICKS, done });
      this.reviewMirrorWaits();
    });
  }

  /** The list of name servers has changed. */
  tellNameServers(): void {
    for (const session of this.sessions.values()) session.sendNameServers(this.options.metadata.nameServers);
  }

  close(): void {
    this.closed = true;
    this.ticker?.cancel();
    for (const name of [...this.sessions.keys()]) this.drop(name, 0);
  }

  private watch(): void {
    this.ticker ??= startTicking(this.options.clock, () => this.tick());
  }

  private register(link: BrokerSession["link"], name: string, registration: Registration): BrokerSession {
    const { metadata } = this.options;
    const { standby, protocol, reports, revision, search, dialled } = registration;
    const caller = callerOf(registration);
    if (this.closed) throw new GantryError("UNAVAILABLE", "The name server is shutting down.", { retryable: true });
    checkProtocol(protocol, caller, "the active name server");
    if (metadata.refusal) throw metadata.refusal;
    this.checkFormat(registration);
    const running = this.sessions.get(name)?.registration;
    if (standby === "") checkBroker(metadata.catalog, registration, running, this.options.local?.name);
    else checkStandby(metadata.catalog, registration, this.sessions.size);
    if (running?.search === search && running.dialled !== dialled)
      throw new GantryError("NOT_LEADER", "It has registered here by another address.", { retryable: true });
    this.checkStoreIsCurrent(reports);
    if (revision > metadata.catalog.revision) {
      const refusal = (metadata.refusal = storeBehind(caller));
      this.options.logger.error({ revision, stored: metadata.catalog.revision }, refusal.message);
      throw refusal;
    }
    this.drop(name, 0);
    const session = new BrokerSession(link, registration);
    session.onHeartbeat({ reports, changesSeen: 0 });
    this.sessions.set(name, session);
    this.noteArrival(name);
    this.reviewUnchecked();
    this.watch();
    this.completeRegistration(session).catch((caught: unknown): void => {
      const error = GantryError.from(caught);
      // A slow store is not the broker's fault, so the broker counts as live while it dials again.
      if (this.sessions.get(name) === session) this.drop(name, error.retryable ? SILENCE_TICKS : 0, error);
    });
    return session;
  }

  private noteArrival(name: string): void {
    if (!this.expected.delete(name)) return;
    for (const other of this.expected) {
      const left = this.grace.get(other);
      if (left === undefined) this.expected.delete(other);
      else this.grace.set(other, this.hasArrival ? Math.max(left, ARRIVAL_TICKS) : SILENCE_TICKS);
    }
    this.hasArrival = true;
  }

  private async completeRegistration(session: BrokerSession): Promise<void> {
    const { metadata, logger } = this.options;
    const { broker, standby, protocol } = session.registration;
    if (standby === "") {
      const record = { ...broker!, protocol: protocol!.newest, live: true };
      await metadata.change((catalog: Catalog): Decision<void> => {
        // The version may have risen while this change waited for its turn.
        this.checkFormat(session.registration);
        return admitBroker(catalog, record);
      });
      logger.info({ broker: record.name, address: record.address }, "A broker has registered");
    }
    // A name server that was frozen may have been deposed meanwhile, and must not send its stale metadata.
    await metadata.confirm();
    session.list(metadata.catalog);
    session.sendNameServers(metadata.nameServers);
    this.applyPlacement();
  }

  private formatRefusal(registration: Registration): GantryError | undefined {
    return formatRefusal(this.options.metadata.catalog, registration.protocol!.newest, callerOf(registration));
  }

  private checkFormat(registration: Registration): void {
    const refusal = this.formatRefusal(registration);
    if (refusal) throw refusal;
  }

  private async reviewFormat(): Promise<void> {
    const { metadata, markDirectory, logger } = this.options;
    if (this.raising || this.closed || metadata.refusal || !mayRaiseFormat(metadata)) return;
    this.raising = true;
    try {
      if (!(await raiseFormat(metadata, markDirectory))) return;
      logger.info(
        { version: metadata.catalog.formatVersion },
        "Every node is upgraded, so the stored format has risen",
      );
      // A broker that was removed is not waited for, and may still be running.
      for (const [name, { registration }] of this.sessions) {
        const refusal = this.formatRefusal(registration);
        if (refusal) this.drop(name, 0, refusal);
      }
    } catch (err) {
      this.logFailure(err, "The cluster's format version could not be raised");
    } finally {
      this.raising = false;
    }
  }

  private checkStoreIsCurrent(reports: readonly CopyReport[]): void {
    this.compareWithStore(reports);
    const { refusal } = this.options.metadata;
    if (refusal) throw refusal;
  }

  /** A store that was restored from a backup could elect a replica that has since fallen behind. */
  private compareWithStore(reports: readonly CopyReport[]): void {
    const { metadata, logger } = this.options;
    for (const { shard, epoch, version, broker } of metadata.refusal ? [] : reports) {
      const record = metadata.catalog.shards.get(shard);
      if (record && epoch <= record.epoch && version <= record.version) continue;
      metadata.refusal = metadataBehind(shard);
      logger.error({ shard, broker }, metadata.refusal.message);
    }
  }

  /**
   * A replica reports its epoch once its log is open. The wait for a replica that is down or slow to open is limited.
   */
  private reviewUnchecked(): void {
    const { unchecked, catalog } = this.options.metadata;
    for (const id of unchecked) {
      const hasReported = (broker: string): boolean =>
        !this.isLive(broker) || (this.report(broker, id)?.epoch ?? 0) > 0;
      if (this.ticks >= SILENCE_TICKS || catalog.shards.get(id)!.replicas.every(hasReported)) unchecked.delete(id);
    }
  }

  private drop(name: string, graceTicks: number, error?: GantryError): void {
    this.sessions.get(name)?.link.close(error);
    this.sessions.delete(name);
    if (graceTicks > 0) this.grace.set(name, graceTicks);
    else this.grace.delete(name);
    this.reviewMirrorWaits();
  }

  private reviewMirrorWaits(): void {
    if (this.mirrorWaits.length === 0) return;
    const responsive = [...this.sessions.values()].filter(({ silentTicks }) => silentTicks < MIRROR_WAIT_TICKS);
    this.mirrorWaits = this.mirrorWaits.filter(({ sent, ticksLeft, done }): boolean => {
      const waits = ticksLeft > 0 && responsive.some((session) => session.changesSeen < (sent.get(session) ?? 0));
      if (!waits) done();
      return waits;
    });
  }

  private tick(): void {
    const { metadata, local } = this.options;
    for (const [name, ticks] of this.grace) {
      if (ticks > 1) this.grace.set(name, ticks - 1);
      else this.grace.delete(name);
    }
    for (const [name, session] of this.sessions) {
      session.tick();
      if (session.silentTicks >= SILENCE_TICKS) this.drop(name, 0);
    }
    for (const waiter of this.mirrorWaits) waiter.ticksLeft--;
    this.reviewMirrorWaits();
    this.localReports = new Map(local?.reports().map((report) => [report.shard, report]));
    this.compareWithStore([...this.localReports.values()]);
    this.ticks++;
    this.uptime.tick(metadata.catalog.brokers);
    this.reviewUnchecked();
    for (const { id, leader } of metadata.catalog.shards.values()) {
      const isIdle =
        this.isChecked(id) &&
        (this.sessions.has(leader) || leader === local?.name) &&
        !this.report(leader, id)?.serving;
      const before = this.idle.get(id);
      if (isIdle) this.idle.set(id, { leader, ticks: before?.leader === leader ? before.ticks + 1 : 0 });
      else this.idle.delete(id);
    }
    void this.reviewFormat();
    this.applyPlacement();
  }

  private applyPlacement(): void {
    const { metadata, logger } = this.options;
    // The stop may begin while the change waits for its turn.
    const changes = (catalog: Catalog): Item[] =>
      this.closed || this.options.isStopping()
        ? []
        : [...nextChanges(catalog, this, this.replicas), ...recordReplicaCount(catalog, this.replicas)];
    if (this.applyingPlacement || metadata.refusal || changes(metadata.catalog).length === 0) return;
    this.applyingPlacement = true;
    metadata
      .change((catalog: Catalog) => {
        const put = changes(catalog).slice(0, WRITES_PER_CHANGE_MAX);
        const moves = put.filter((item) => "leader" in item && item.leader !== catalog.shards.get(item.id)!.leader);
        return { put, result: put.filter((item) => "live" in item || moves.includes(item)) };
      })
      .then((notable): void => {
        for (const item of notable) {
          if ("live" in item)
            logger[item.live ? "info" : "warn"](
              { broker: item.name },
              item.live ? "A broker is back" : "A broker is down",
            );
          else if ("leader" in item) {
            this.idle.delete(item.id);
            logger.warn({ shard: item.id, leader: item.leader, inSync: item.inSync }, "A shard has a new leader");
          }
        }
      })
      .catch((err: unknown): void => this.logFailure(err, "A change to the cluster could not be stored"))
      .finally(() => (this.applyingPlacement = false));
  }

  /** A change that fails is tried again on every tick, so a failure that only repeats the last one is not logged. */
  private logFailure(err: unknown, text: string): void {
    const { reason } = GantryError.from(err);
    if (this.failures.get(text) !== reason) this.options.logger.error({ err }, text);
    this.failures.set(text, reason);
  }
}

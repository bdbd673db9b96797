/**
 * A mirror lists the metadata once in each session, and then applies the name server's changes in order. A change made
 * here is decided against the mirror and sent to the name server as a compare-and-swap, so a stale mirror cannot
 * overwrite anything. Without a session, reads go on from memory.
 */
import type { CopyReport, Listing, SessionResponse } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { HEARTBEAT_TICKS, startTicking } from "../../../common/model/cluster/cluster-timing.js";
import { errorFromProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Network } from "../../../common/model/cluster/network.js";
import { PROTOCOL } from "../../../common/model/cluster/protocol.js";
import { Catalog } from "../store/catalog.js";
import { type ShardInspection, reportShards } from "../recovery/broker-reports.js";
import { type Decision, Metadata, type NameServerInfo } from "./metadata.js";
import { isRefusal, NameServerSearch, type SessionLink } from "../sessions/name-server-search.js";
import { fromWireWrites, toWireWrites } from "../store/store-change.js";
import type { StoreChange, StoreEntry } from "../store/store.js";

const PENDING_REQUESTS_MAX = 10_000;
/** A name server that is awake but has not answered in this time has a stalled disk. */
const ANSWER_TICKS = 100;
/** `cluster status` does not wait out a frozen name server. */
const REPORTS_TICKS = 5;
const REFERRED_ADDRESSES_MAX = 64;

export interface MirrorOptions {
  readonly addresses: readonly string[];
  /** Empty until the data directory has been in a cluster. */
  readonly clusterId: string;
  /** Who registers: a broker, or the name server with this address. */
  readonly broker?: BrokerRecord;
  readonly standby?: string;
  /** The catalog to start from. */
  readonly catalog?: Catalog;
  readonly network: Network;
  readonly clock: Clock;
  readonly logger: Logger;
  reports(): CopyReport[];
  /** What a broker's shards hold, for a rebuild. */
  inspectShards?(): Promise<ShardInspection>;
  /** The name server has rejected this broker. The mirror keeps trying to register. */
  refused(error: GantryError): void;
}

interface PendingRequest {
  ticksLeft: number;
  answer(step: SessionResponse["step"] | undefined): void;
}

/** A broker's session with the name server, and the copy of the metadata that it keeps up to date. */
export class MirroredMetadata extends Metadata {
  /** Resolves when the catalog is first filled. */
  readonly ready: Promise<void>;
  private readonly ticker: Timer;
  private readonly pending: Map<number, PendingRequest> = new Map();
  private readonly search: NameServerSearch;
  /** The addresses of name servers that other nodes have referred to. */
  private referred: string[] = [];
  /** The entries received so far. Undefined once the session's listing is complete. */
  private listing: StoreEntry[] | undefined = [];
  private becomeReady!: () => void;
  /** The latest error of each code since the last session. */
  private readonly failures: Map<string, GantryError> = new Map();
  private lastRequestNumber: number = 0;
  private changesSeen: number = 0;
  private ticksToHeartbeat: number = HEARTBEAT_TICKS;

  constructor(private readonly options: MirrorOptions) {
    super();
    const { broker, standby = "" } = options;
    this.catalog = options.catalog ?? this.catalog;
    this.ready = new Promise((resolve: () => void): void => void (this.becomeReady = resolve));
    this.search = new NameServerSearch(options.network, {
      addresses: (): string[] => this.addresses,
      registration: () => ({ ...this.knowledge(), broker, standby, protocol: PROTOCOL, reports: options.reports() }),
      receive: (response: SessionResponse, link: SessionLink): void => this.receive(response, link),
      failed: (address: string, error: GantryError, wasFound: boolean): void =>
        this.onLinkFailed(address, error, wasFound),
    });
    this.ticker = startTicking(options.clock, () => this.tick());
    this.search.dial();
  }

  override isStale(): boolean {
    return this.link === undefined;
  }

  change<Result>(decide: (catalog: Catalog) => Decision<Result>): Promise<Result> {
    return this.decideUntilSwapped(decide, (change: StoreChange): Promise<boolean> => this.swap(change));
  }

  async reports(): Promise<CopyReport[]> {
    if (!this.canAsk) return [];
    const step = await this.ask(REPORTS_TICKS, (value: number) =>
      this.link!.send({ step: { case: "askReports", value } }),
    );
    return step?.case === "reports" ? step.value.reports : [];
  }

  /** Reports now, rather than with the next heartbeat. */
  sendHeartbeat(): void {
    const { links } = this.search;
    if (links.length === 0) return;
    this.ticksToHeartbeat = HEARTBEAT_TICKS;
    const value = { reports: this.options.reports(), changesSeen: this.changesSeen };
    for (const link of links) link.send({ step: { case: "heartbeat", value } });
  }

  close(): void {
    this.ticker.cancel();
    this.search.close();
    this.forgetSession();
  }

  private get link(): SessionLink | undefined {
    return this.search.found?.link;
  }

  private get addresses(): string[] {
    const { addresses, standby } = this.options;
    const all = new Set([...addresses, ...this.nameServers.map(({ address }) => address), ...this.referred]);
    return [...all].filter((address: string): boolean => address !== standby);
  }

  /**
   * What the registration says about the metadata already held. A cluster that never had a broker is left out, since
   * `metadata move` may replace it with another.
   */
  private knowledge(): { clusterId: string; revision?: number; digest?: Buffer } {
    const { catalog } = this;
    if (catalog.brokers.size === 0) return { clusterId: this.options.clusterId };
    return { clusterId: catalog.cluster!.id, revision: catalog.revision, digest: catalog.digest() };
  }

  private get canAsk(): boolean {
    return this.link !== undefined && !this.listing && this.pending.size < PENDING_REQUESTS_MAX;
  }

  async swap({ expected, writes }: StoreChange): Promise<boolean> {
    if (!this.canAsk) throw this.unreachable(false);
    const value = { expected: Object.fromEntries(expected), ...toWireWrites(writes) };
    const step = await this.ask(ANSWER_TICKS, (number: number) =>
      this.link!.send({ step: { case: "swap", value: { number, ...value } } }),
    );
    if (step?.case !== "swapAnswer") throw this.unreachable(true);
    if (step.value.error) throw errorFromProto(step.value.error);
    return step.value.swapped;
  }

  private unreachable(outcomeUnknown: boolean): GantryError {
    const refusal = [...this.failures.values()].find(isRefusal)?.reason ?? "";
    const state =
      this.nameServers.length > 0
        ? "No name server is active: one is being elected, or etcd has lost its quorum."
        : `The name server at ${this.addresses.join(",")} is not answering.`;
    return new GantryError("UNAVAILABLE", `${state} ${refusal}`.trim(), {
      hint: "Topics and groups cannot be changed until it is back. Sending and consuming go on.",
      retryable: true,
      outcomeUnknown,
    });
  }

  /** Undefined if no answer came. */
  private ask(ticks: number, send: (number: number) => void): Promise<SessionResponse["step"] | undefined> {
    const number = (this.lastRequestNumber = (this.lastRequestNumber + 1) >>> 0);
    return new Promise((resolve): void => {
      const answer: PendingRequest["answer"] = (step) => {
        this.pending.delete(number);
        resolve(step);
      };
      this.pending.set(number, { ticksLeft: ticks, answer });
      send(number);
    });
  }

  private receive({ step }: SessionResponse, link: SessionLink): void {
    if (step.case === "swapAnswer" || step.case === "reports") this.pending.get(step.value.number)?.answer(step);
    else if (step.case === "change") {
      for (const change of step.value.changes) this.apply(fromWireWrites(change), Number(change.revision));
      this.changesSeen += step.value.changes.length;
      this.sendHeartbeat();
    } else if (step.case === "listing" && this.listing) this.takeListing(this.listing, step.value);
    else if (step.case === "nameServers") this.updateNameServers(step.value.nameServers);
    else if (step.case === "askKnowledge") {
      this.options.inspectShards?.().then(
        (contents: ShardInspection): void => reportShards(link, this.catalog, contents),
        (err: unknown): void => this.options.logger.error({ err }, "The shards could not be read for the rebuild"),
      );
    }
  }

  private takeListing(earlier: StoreEntry[], { entries, last, revision, unchanged }: Listing): void {
    const all = (this.listing = earlier.concat(entries));
    if (!last) return;
    this.listing = undefined;
    if (this.failures.size > 0)
      this.options.logger.info({ address: this.search.found!.address }, "The name server is answering");
    this.failures.clear();
    // Watchers are told even if nothing changed, so that they retry the changes that failed without a session.
    this.adopt(unchanged ? this.catalog : new Catalog(all, revision));
    this.becomeReady();
  }

  /**
   * A list from the active name server replaces the known one. A list from any other node may be stale, and only adds
   * addresses to try.
   */
  private updateNameServers(all: readonly NameServerInfo[]): void {
    if (this.link) this.nameServers = all.map(({ address, active, protocol }) => ({ address, active, protocol }));
    const named = [...all.map(({ address }: NameServerInfo): string => address), ...this.referred];
    this.referred = this.link ? [] : [...new Set(named)].slice(0, REFERRED_ADDRESSES_MAX);
  }

  private onLinkFailed(address: string, error: GantryError, wasFound: boolean): void {
    if (wasFound) this.forgetSession();
    // Only the active name server takes a session, so a referral is normal and is not logged.
    const isWorthLogging =
      !this.failures.has(error.code) && (error.code !== "NOT_LEADER" || this.referred.length === 0);
    if (isWorthLogging) {
      const level = isRefusal(error) ? "error" : "warn";
      this.options.logger[level]({ address, error: error.message }, "Waiting for the name server");
    }
    this.failures.set(error.code, error);
    if (isRefusal(error)) this.options.refused(error);
  }

  private forgetSession(): void {
    this.listing = [];
    this.changesSeen = 0;
    this.nameServers = this.withNoneActive();
    for (const request of [...this.pending.values()]) request.answer(undefined);
  }

  private tick(): void {
    for (const request of [...this.pending.values()]) if (--request.ticksLeft <= 0) request.answer(undefined);
    this.search.tick();
    if (--this.ticksToHeartbeat <= 0) this.sendHeartbeat();
    this.search.dial();
  }
}

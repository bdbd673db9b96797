import type { CopyReport, Listing, SessionResponse } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord } from "../../../../gen/gantry/store/v1/metadata_pb.js";
import type { Clock, Timer } from "../../../common/util/clock.js";
import { HEARTBEAT_TICKS, startTicking } from "../../../common/model/cluster-timing.js";
import { errorFromProto } from "../../../common/model/encoding/error-proto.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Logger } from "../../../common/util/logger.js";
import type { Network } from "../../../common/model/network.js";
import { PROTOCOL } from "../../../common/model/protocol.js";
import { Catalog } from "../store/catalog.js";
import { type InspectShards, reportShards } from "../recovery/broker-reports.js";
import { type Decision, Metadata, type NameServerInfo } from "./metadata.js";
import { isRefusal, NameServerSearch, type SessionLink } from "../sessions/name-server-search.js";
import { fromWireWrites, toWireWrites } from "../store/store-change.js";
import type { StoreChange, StoreEntry } from "../store/store.js";

const QUESTIONS_MAX = 10_000;
/** A name server that is awake but has not answered in this time has a stalled disk. */
const ANSWER_TICKS = 100;
/** `cluster status` does not wait out a frozen name server. */
const REPORTS_TICKS = 5;
const LEARNT_ADDRESSES_MAX = 64;

export interface MirrorOptions {
  readonly addresses: readonly string[];
  /** Empty until the data directory has been in a cluster. */
  readonly clusterId: string;
  /** Who registers: a broker, or the name server with this address. */
  readonly broker?: BrokerRecord;
  readonly standby?: string;
  /** What is known already. */
  readonly catalog?: Catalog;
  readonly network: Network;
  readonly clock: Clock;
  readonly logger: Logger;
  reports(): CopyReport[];
  /** What a broker's shards hold, for a rebuild. */
  survey?(): Promise<InspectShards>;
  /** The name server has turned this broker away. It is asked again all the same. */
  refused(error: GantryError): void;
}

interface Question {
  ticksLeft: number;
  answer(step: SessionResponse["step"] | undefined): void;
}

/** A broker's session with the name server, and the copy of the metadata that it keeps up to date. */
export class MirroredMetadata extends Metadata {
  /** Resolves when the catalog is first filled. */
  readonly ready: Promise<void>;
  private readonly options: MirrorOptions;
  private readonly ticker: Timer;
  private readonly questions: Map<number, Question> = new Map();
  private readonly search: NameServerSearch;
  /** The name servers that others have named. */
  private learnt: string[] = [];
  /** Set until the session has had its whole listing. */
  private listing: StoreEntry[] | undefined = [];
  private becomeReady!: () => void;
  /** Since there last was a session. */
  private readonly troubles: Map<string, GantryError> = new Map();
  private lastQuestion: number = 0;
  private changesSeen: number = 0;
  private ticksToBeat: number = HEARTBEAT_TICKS;

  constructor(options: MirrorOptions) {
    super();
    const { broker, standby = "" } = options;
    this.options = options;
    this.catalog = options.catalog ?? this.catalog;
    this.ready = new Promise((resolve: () => void): void => void (this.becomeReady = resolve));
    this.search = new NameServerSearch(options.network, {
      addresses: (): string[] => this.addresses,
      registration: () => ({ ...this.knowledge(), broker, standby, protocol: PROTOCOL, reports: options.reports() }),
      receive: (response: SessionResponse, link: SessionLink): void => this.receive(response, link),
      failed: (address: string, error: GantryError, wasFound: boolean): void => this.lose(address, error, wasFound),
    });
    this.ticker = startTicking(options.clock, () => this.tick());
    this.search.dial();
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
  beat(): void {
    const { links } = this.search;
    if (links.length === 0) return;
    this.ticksToBeat = HEARTBEAT_TICKS;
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
    const all = new Set([...addresses, ...this.nameServers.map(({ address }) => address), ...this.learnt]);
    return [...all].filter((address: string): boolean => address !== standby);
  }

  /** A cluster that never had a broker is not worth remembering: the metadata of another may be moved in over it. */
  private knowledge(): { clusterId: string; revision?: number; digest?: Buffer } {
    const { catalog } = this;
    if (catalog.brokers.size === 0) return { clusterId: this.options.clusterId };
    return { clusterId: catalog.cluster!.id, revision: catalog.revision, digest: catalog.digest() };
  }

  private get canAsk(): boolean {
    return this.link !== undefined && !this.listing && this.questions.size < QUESTIONS_MAX;
  }

  private async swap({ expected, writes }: StoreChange): Promise<boolean> {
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
    const refusal = [...this.troubles.values()].find(isRefusal)?.reason ?? "";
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
    const number = (this.lastQuestion = (this.lastQuestion + 1) >>> 0);
    return new Promise((resolve): void => {
      const answer: Question["answer"] = (step) => {
        this.questions.delete(number);
        resolve(step);
      };
      this.questions.set(number, { ticksLeft: ticks, answer });
      send(number);
    });
  }

  private receive({ step }: SessionResponse, link: SessionLink): void {
    if (step.case === "swapAnswer" || step.case === "reports") this.questions.get(step.value.number)?.answer(step);
    else if (step.case === "change") {
      for (const change of step.value.changes) this.apply(fromWireWrites(change), Number(change.revision));
      this.changesSeen += step.value.changes.length;
      this.beat();
    } else if (step.case === "listing" && this.listing) this.takeListing(this.listing, step.value);
    else if (step.case === "nameServers") this.meet(step.value.nameServers);
    else if (step.case === "askKnowledge") {
      this.options.survey?.().then(
        (survey: InspectShards): void => reportShards(link, this.catalog, survey),
        (err: unknown): void => this.options.logger.error({ err }, "The shards could not be read for the rebuild"),
      );
    }
  }

  private takeListing(earlier: StoreEntry[], { entries, last, revision, unchanged }: Listing): void {
    const all = (this.listing = earlier.concat(entries));
    if (!last) return;
    this.listing = undefined;
    if (this.troubles.size > 0)
      this.options.logger.info({ address: this.search.found!.address }, "The name server is answering");
    this.troubles.clear();
    // Watchers hear of it even so, since what they failed to store meanwhile can now be stored.
    this.adopt(unchanged ? this.catalog : new Catalog(all, revision));
    this.becomeReady();
  }

  /** The active name server's word replaces the list. Any other node's may be old, and only adds addresses to try. */
  private meet(all: readonly NameServerInfo[]): void {
    if (this.link) this.nameServers = all.map(({ address, active, protocol }) => ({ address, active, protocol }));
    const named = [...all.map(({ address }: NameServerInfo): string => address), ...this.learnt];
    this.learnt = this.link ? [] : [...new Set(named)].slice(0, LEARNT_ADDRESSES_MAX);
  }

  private lose(address: string, error: GantryError, wasFound: boolean): void {
    if (wasFound) this.forgetSession();
    // Only the active name server takes a session, so one referral is no news.
    const isNews = !this.troubles.has(error.code) && (error.code !== "NOT_LEADER" || this.learnt.length === 0);
    if (isNews) {
      const level = isRefusal(error) ? "error" : "warn";
      this.options.logger[level]({ address, error: error.message }, "Waiting for the name server");
    }
    this.troubles.set(error.code, error);
    if (isRefusal(error)) this.options.refused(error);
  }

  private forgetSession(): void {
    this.listing = [];
    this.changesSeen = 0;
    this.nameServers = this.nameServers.map((one: NameServerInfo): NameServerInfo => ({ ...one, active: false }));
    for (const question of [...this.questions.values()]) question.answer(undefined);
  }

  private tick(): void {
    for (const question of [...this.questions.values()]) if (--question.ticksLeft <= 0) question.answer(undefined);
    this.search.tick();
    if (--this.ticksToBeat <= 0) this.beat();
    this.search.dial();
  }
}

import {
  type CopyReport,
  Registry,
  type SessionRequestSchema,
  type SessionResponse,
} from "../../gen/gantry/peer/v1/registry_pb.js";
import type { BrokerRecord } from "../../gen/gantry/store/v1/metadata_pb.js";
import type { Clock, Timer } from "../model/clock.js";
import { HEARTBEAT_TICKS, SILENCE_TICKS, startTicking } from "../model/cluster-timing.js";
import { errorFromProto } from "../model/error-proto.js";
import { GantryError } from "../model/errors.js";
import type { Logger } from "../model/logger.js";
import type { Link, Network } from "../model/network.js";
import type { Catalog } from "./catalog.js";
import { type Decision, Metadata } from "./metadata.js";
import { fromWireWrites, toWireWrites } from "./store-change.js";
import type { StoreChange, StoreEntry } from "./store.js";

const QUESTIONS_MAX = 10_000;
/** A name server that is awake but has not answered in this time has a stalled disk. */
const ANSWER_TICKS = 100;
/** `cluster status` does not wait out a frozen name server. */
const REPORTS_TICKS = 5;
/** After a refusal, which is unlikely to pass by itself. */
const REFUSED_TICKS = 10;

export interface MirrorOptions {
  readonly addresses: readonly string[];
  /** Empty until the data directory has been in a cluster. */
  readonly clusterId: string;
  readonly broker: BrokerRecord;
  readonly network: Network;
  readonly clock: Clock;
  readonly logger: Logger;
  reports(): CopyReport[];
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
  private link: Link<typeof SessionRequestSchema> | undefined;
  private address: string = "";
  /** Set until the session has had its whole listing. */
  private listing: StoreEntry[] | undefined = [];
  private becomeReady!: () => void;
  private lastTrouble: GantryError | undefined;
  private dials: number = 0;
  private lastQuestion: number = 0;
  private changesSeen: number = 0;
  private silentTicks: number = 0;
  private ticksToNext: number = 0;

  constructor(options: MirrorOptions) {
    super();
    this.options = options;
    this.ready = new Promise((resolve: () => void): void => void (this.becomeReady = resolve));
    this.ticker = startTicking(options.clock, () => this.tick());
    this.dial();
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
    if (!this.link) return;
    this.ticksToNext = HEARTBEAT_TICKS;
    this.link.send({
      step: { case: "heartbeat", value: { reports: this.options.reports(), changesSeen: this.changesSeen } },
    });
  }

  close(): void {
    this.ticker.cancel();
    this.hangUp();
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
    const refusal = this.lastTrouble?.retryable === false ? ` ${this.lastTrouble.reason}` : "";
    return new GantryError("UNAVAILABLE", `The name server at ${this.address} is not answering.${refusal}`, {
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

  private dial(): void {
    const { addresses, network, broker } = this.options;
    this.address = addresses[this.dials++ % addresses.length]!;
    this.silentTicks = this.changesSeen = 0;
    this.ticksToNext = HEARTBEAT_TICKS;
    this.link = network.dial(this.address, Registry.method.session, {
      message: (response: SessionResponse): void => this.receive(response),
      closed: (error: GantryError): void => this.lose(error),
    });
    const clusterId = this.catalog.cluster?.id ?? this.options.clusterId;
    this.link.send({ step: { case: "registration", value: { clusterId, broker, reports: this.options.reports() } } });
  }

  private receive({ step }: SessionResponse): void {
    this.silentTicks = 0;
    if (step.case === "swapAnswer" || step.case === "reports") this.questions.get(step.value.number)?.answer(step);
    else if (step.case === "change") {
      this.apply(fromWireWrites(step.value), Number(step.value.revision));
      this.changesSeen++;
      this.beat();
    } else if (step.case === "listing" && this.listing) {
      const entries = (this.listing = this.listing.concat(step.value.entries));
      if (!step.value.last) return;
      this.listing = undefined;
      if (this.lastTrouble) this.options.logger.info({ address: this.address }, "The name server is answering");
      this.lastTrouble = undefined;
      this.replace(entries);
      this.becomeReady();
    }
  }

  private lose(error: GantryError): void {
    this.hangUp();
    const isRefusal =
      !error.retryable && !error.outcomeUnknown && error.code !== "UNAVAILABLE" && error.code !== "CANCELLED";
    this.ticksToNext = isRefusal ? REFUSED_TICKS : 0;
    if (this.lastTrouble?.code !== error.code) {
      this.options.logger[isRefusal ? "error" : "warn"](
        { address: this.address, error: error.message },
        "Waiting for the name server",
      );
    }
    this.lastTrouble = error;
    if (isRefusal) this.options.refused(error);
  }

  private hangUp(): void {
    this.link?.close();
    this.link = undefined;
    this.listing = [];
    for (const question of [...this.questions.values()]) question.answer(undefined);
  }

  private tick(): void {
    for (const question of [...this.questions.values()]) if (--question.ticksLeft <= 0) question.answer(undefined);
    if (this.link && ++this.silentTicks >= SILENCE_TICKS) {
      this.lose(new GantryError("UNAVAILABLE", "It has been silent for too long.", { retryable: true }));
    }
    if (--this.ticksToNext > 0) return;
    if (this.link) this.beat();
    else this.dial();
  }
}

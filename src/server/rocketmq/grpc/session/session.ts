/** What this gateway remembers of one client. None of it is needed to send, or to settle a message. */
import { create } from "@bufbuild/protobuf";
import { Code, type Settings } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import {
  CheckTransactionsRequestSchema,
  EndTransactionRequestSchema,
} from "../../../../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../../../../gen/gantry/v1/transaction_pb.js";
import type { Principal } from "../../../api/access/access.js";
import type { Poller } from "../../../api/consumer/poll-api.js";
import type { ProducerApi } from "../../../api/producer/producer-api.js";
import type { Clock } from "../../../../common/util/clock.js";
import { GantryError } from "../../../../common/model/errors.js";
import { LIMITS } from "../../../../common/model/limits.js";
import type { GatewayCaller } from "./caller.js";
import { CheckBackStream } from "../../check-back-stream.js";
import { telemetryChecker, type TelemetryStream } from "../producer/telemetry-checker.js";
import type { ClientTopic } from "../../namespaces.js";
import { Refusal } from "../status.js";
import { toMs } from "../time.js";

/** For one client: topics that it answers check-backs of, and subscriptions. */
const TOPICS_MAX = 1024;
/** Clients wait a second after a failed receive. So a receive that comes sooner shows that the connection is intact. */
const LOSS_GRACE_MS = 300;

/** A client's membership of one group. */
export interface GroupMembership {
  readonly poller: Poller;
  readonly isPush: boolean;
  /** A push consumer repeats an attempt's id when it did not get the answer. */
  lastAttempt?: { id: string; leases: readonly string[] };
}

export class Session {
  /** The client's id, as a member's or producer's name. */
  readonly name: string;
  lastSeenMs: number = 0;
  requestTimeoutMs: number = 0;
  /** When a failure of its receives was last logged. */
  warnedAtMs: number = -Infinity;
  /** Counts its ReceiveMessage calls. */
  readonly receives: { begun: number; ended: number } = { begun: 0, ended: 0 };
  private readonly subscriptions: Map<string, GroupMembership> = new Map();
  private readonly checkBacks: Map<string, CheckBackStream> = new Map();
  private hasChecker: boolean = false;
  private telemetry: { stream: TelemetryStream; caller: GatewayCaller } | undefined;

  constructor(
    clientId: string,
    private readonly producer: ProducerApi,
    private readonly clock: Clock,
  ) {
    this.name = clientId
      .slice(-LIMITS.nameCharacters)
      .replace(/[^\w.-]/g, "-")
      .replace(/^[.-]/, "_");
  }

  get isConnected(): boolean {
    return this.telemetry !== undefined;
  }

  get isEmpty(): boolean {
    return !this.isConnected && this.subscriptions.size === 0;
  }

  /** A new Telemetry stream replaces the client's previous one. */
  connect(stream: TelemetryStream, caller: GatewayCaller): void {
    this.endCheckBacks();
    this.telemetry = { stream, caller };
    // Closing a silent client's connection would end its leases, though it may only be blocked in a handler.
    stream.keepsConnection = (): boolean => [...this.subscriptions.values()].some(({ poller }) => !poller.isIdle);
    stream.onClose((cause: "ended" | "lost"): void => {
      if (this.telemetry?.stream !== stream) return;
      this.telemetry = undefined;
      this.departUnlessReceiving(cause === "lost" ? "lost" : "stopped");
    });
  }

  configure({ requestTimeout, pubSub }: Settings): void {
    this.requestTimeoutMs = requestTimeout ? toMs(requestTimeout) : 0;
    if (pubSub.case !== "publishing") return;
    for (const topic of pubSub.value.topics.slice(0, TOPICS_MAX)) this.answerChecksOf(topic);
  }

  /** The client has begun or ended a transaction. A client's settings do not say whether it has a checker. */
  noteChecker(): void {
    this.hasChecker = true;
  }

  answerChecksOf({ name, resourceNamespace }: ClientTopic): void {
    if (!this.telemetry) return;
    const { stream, caller } = this.telemetry;
    let responses: CheckBackStream | undefined;
    try {
      const topic = caller.topicOf({ name, resourceNamespace });
      if (this.checkBacks.has(topic) || this.checkBacks.size >= TOPICS_MAX) return;
      const names = { own: topic, client: { name, resourceNamespace } };
      responses = new CheckBackStream(
        telemetryChecker(stream, names, (id) => this.countCheckBack(caller.principal, id)),
      );
      this.checkBacks.set(topic, responses);
      responses.onClose((): void => void this.checkBacks.delete(topic));
      const request = create(CheckTransactionsRequestSchema, {
        group: topic,
        producer: this.name,
        answersUnknown: true,
      });
      this.producer.checkTransactions(caller.principal, request, responses);
    } catch (caught) {
      responses?.end();
      // Its sends to that topic are refused for the same reason, and say why.
      if (!(caught instanceof GantryError || caught instanceof Refusal)) throw caught;
    }
  }

  subscription(key: string): GroupMembership | undefined {
    return this.subscriptions.get(key);
  }

  /**
   * If two receives subscribe at once, the first subscription is kept. A poller joins nothing before its first poll.
   */
  subscribe(key: string, subscription: GroupMembership): GroupMembership {
    if (this.subscriptions.size >= TOPICS_MAX) {
      throw new Refusal(Code.BAD_REQUEST, `One client may have at most ${TOPICS_MAX} subscriptions. Use several.`);
    }
    if (!this.subscriptions.has(key)) this.subscriptions.set(key, subscription);
    return this.subscriptions.get(key)!;
  }

  /**
   * The client is gone. What a push consumer held goes to other members now; what a simple consumer received stays
   * invisible for as long as it asked.
   */
  depart(reason: "lost" | "stopped"): void {
    this.endCheckBacks();
    this.leaveGroups(reason);
  }

  /** The gateway is stopping. */
  close(): void {
    for (const { poller } of this.subscriptions.values()) poller.leave("stopped");
    this.subscriptions.clear();
  }

  /**
   * The Telemetry stream has ended, but a proxy may have cut just that quiet stream. A broken connection would end the
   * client's receives too. So the client leaves its groups only if it has no receive open, and begins none soon.
   */
  private departUnlessReceiving(reason: "lost" | "stopped"): void {
    this.endCheckBacks();
    const { begun } = this.receives;
    this.clock.after(LOSS_GRACE_MS, (): void => {
      if (this.receives.begun === begun && this.receives.ended === begun) this.leaveGroups(reason);
    });
  }

  private leaveGroups(reason: "lost" | "stopped"): void {
    for (const [key, { poller, isPush }] of this.subscriptions) {
      if (!isPush && !poller.isIdle) continue;
      poller.leave(reason);
      this.subscriptions.delete(key);
    }
  }

  /**
   * RocketMQ clients never send "unknown", so the gateway sends it for those that have a checker. A later answer still
   * counts.
   */
  private countCheckBack(principal: Principal, id: string): void {
    if (!this.hasChecker) return;
    const request = create(EndTransactionRequestSchema, { id, outcome: Outcome.UNKNOWN });
    // If it fails, the client is merely asked once more.
    this.producer.endTransaction(principal, request).catch((): void => undefined);
  }

  private endCheckBacks(): void {
    for (const responses of this.checkBacks.values()) responses.end();
  }
}

// What a fault test did and saw, in order. It knows no client and no real time; checker.ts judges it.
//
// A message is named by its `value`: a text that the test makes unique across all topics, and carries in the body.

export interface TopicRules {
  /** Retention may remove its messages. */
  expires?: boolean;
  /** Its receipts promise nothing across a failover. What consumers saw still counts. */
  async?: boolean;
  /** An order key may move on to a higher queue, and its order then runs through both. */
  rebalanced?: boolean;
}

/** Declare each member of a broadcast group as a group of its own. */
export interface GroupRules {
  topic: string;
  order: "key" | "queue" | "none";
  /** Default "block". */
  onDeadLetter?: "block" | "continue";
  /** The group's filter. Default: everything. */
  passes?: (value: string) => boolean;
}

export interface Send {
  topic: string;
  value: string;
  orderKey?: string;
  /** One producer's plain sends with one order key must be stored in the order of the calls. */
  producer?: string;
  /** Makes it a delayed message. */
  notBeforeMs?: number;
  /** It has a time to live, so a group need not get it. */
  mayExpire?: boolean;
  /** Makes it a half message. */
  half?: boolean;
  /** The value of the half message whose transaction this message is also in. Its send needs no outcome. */
  transaction?: string;
  /** The delivery whose acknowledgement carries it. Its send needs no outcome. */
  emittedBy?: Lease;
}

/** What a receipt says about a message. */
export interface Place {
  id?: string;
  queue?: number;
  offset?: number;
}

/** A message as a reader or a member got it. */
export interface SeenMessage extends Place {
  value: string;
  queue: number;
  offset: number;
  storedAtMs?: number;
}

/** Steps count everything recorded, so they order events that share a millisecond. */
interface Span {
  readonly startStep: number;
  /** Infinity while it lasts. */
  endStep: number;
}

export type OperationKind = "send" | "commit" | "rollback" | "cancel" | "ack";

/** A request. Its outcome is unknown until it is told otherwise. */
export class Operation implements Span {
  outcome: "succeeded" | "failed" | "unknown" = "unknown";
  place: Place = {};
  readonly startStep: number;
  endStep = Infinity;

  constructor(
    readonly kind: OperationKind,
    readonly value: string,
    private readonly step: () => number,
    readonly send?: Send,
  ) {
    this.startStep = step();
  }

  succeeded({ id, queue, offset }: Place = {}): void {
    this.place = { id, queue, offset };
    this.outcome = "succeeded";
    this.endStep = this.step();
  }

  /** It was refused, and certainly had no effect. */
  failed(): void {
    this.outcome = "failed";
    this.endStep = this.step();
  }
}

/** One delivery to a member, from the start of its handler. */
export class Lease implements Span {
  /** When its handler succeeded. Infinity if it did not. */
  processedStep = Infinity;
  acknowledgement: Operation | undefined;
  readonly startStep: number;
  endStep = Infinity;

  constructor(
    readonly group: string,
    readonly member: string,
    readonly message: SeenMessage,
    private readonly step: () => number,
  ) {
    this.startStep = step();
  }

  /** The handler succeeded. */
  processed(): void {
    this.processedStep = Math.min(this.processedStep, this.step());
    this.ended();
  }

  /** The handler failed, or the member gave the lease back or learnt that it was lost. */
  ended(): void {
    this.endStep = Math.min(this.endStep, this.step());
  }

  /** The handler succeeded, and the test will hear whether the acknowledgement was stored. */
  ack(): Operation {
    this.processed();
    return (this.acknowledgement = new Operation("ack", this.message.value, this.step));
  }
}

export interface Observation extends SeenMessage {
  topic: string;
  step: number;
  atMs: number;
}

/** The whole topic, read once faults have stopped and everything has drained. */
export interface FinalRead {
  messages: readonly SeenMessage[];
  /** By queue. Default 0. */
  earliestOffsets: Readonly<Record<number, number>>;
}

export class History {
  readonly topics = new Map<string, TopicRules>();
  readonly groups = new Map<string, GroupRules & { deadLetters: Set<string> }>();
  readonly operations: Operation[] = [];
  readonly observations: Observation[] = [];
  readonly leases: Lease[] = [];
  readonly finalReads = new Map<string, FinalRead>();
  /** Cancellations that were answered "already enqueued". */
  readonly enqueued = new Set<string>();
  /** By shard, then by replica. */
  readonly replicas = new Map<string, Map<string, string>>();
  lastFailoverStep = -1;
  private steps = 0;
  private readonly step = () => this.steps++;

  /** `nowMs` is the clock that `notBeforeMs` refers to. */
  constructor(private readonly nowMs: () => number) {}

  topic(name: string, rules: TopicRules = {}): void {
    this.topics.set(name, rules);
  }

  /** A group that starts at the earliest message, and that must have drained by the end. */
  group(name: string, rules: GroupRules): void {
    this.groups.set(name, { ...rules, deadLetters: new Set() });
  }

  /** Call it before the request leaves. Sending a value again stands for a resend with its idempotency key. */
  send(send: Send): Operation {
    if (!this.topics.has(send.topic)) throw new Error(`Declare the topic ${send.topic} first.`);
    return this.begin("send", send.value, send);
  }

  /** A handler emits a message. Give each delivery values of its own, so that the checker can tell attempts apart. */
  emit(lease: Lease, send: Send): void {
    this.send({ ...send, emittedBy: lease });
  }

  /** Also for the answer to a check-back, whose outcome stays unknown. */
  commit(value: string): Operation {
    return this.begin("commit", value);
  }

  rollback(value: string): Operation {
    return this.begin("rollback", value);
  }

  /** It has succeeded if the answer is "cancelled". For the other answer, call `failed` and `alreadyEnqueued`. */
  cancel(value: string): Operation {
    return this.begin("cancel", value);
  }

  alreadyEnqueued(value: string): void {
    this.enqueued.add(value);
  }

  /** A reader without a group got a message. */
  read(topic: string, message: SeenMessage): void {
    this.observations.push({ ...message, topic, step: this.step(), atMs: this.nowMs() });
  }

  deliver(group: string, member: string, message: SeenMessage): Lease {
    this.read(this.groupNamed(group).topic, message);
    const lease = new Lease(group, member, message, this.step);
    this.leases.push(lease);
    return lease;
  }

  /** A member was killed, frozen or cut off: the leases it holds no longer count as live. */
  memberLost(member: string): void {
    for (const lease of this.leases) if (lease.member === member) lease.ended();
  }

  /** The group lists this message as a dead letter at the end. */
  deadLetter(group: string, value: string): void {
    this.groupNamed(group).deadLetters.add(value);
  }

  failover(): void {
    this.lastFailoverStep = this.step();
  }

  finalRead(topic: string, messages: readonly SeenMessage[], earliestOffsets: FinalRead["earliestOffsets"] = {}): void {
    for (const message of messages) this.read(topic, message);
    this.finalReads.set(topic, { messages, earliestOffsets });
  }

  /** A digest of one replica's committed log at the end. */
  replica(shard: string, name: string, digest: string): void {
    this.replicas.set(shard, (this.replicas.get(shard) ?? new Map<string, string>()).set(name, digest));
  }

  private begin(kind: OperationKind, value: string, send?: Send): Operation {
    const operation = new Operation(kind, value, this.step, send);
    this.operations.push(operation);
    return operation;
  }

  private groupNamed(name: string) {
    const group = this.groups.get(name);
    if (!group) throw new Error(`Declare the group ${name} first.`);
    return group;
  }
}

// A consumer of the pattern `events.*`, whose topics are created while faults are injected. Its pull is served by the
// product's Consumer API, on one broker after another.
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { PullRequestSchema, type PullResponse } from "../../../gen/gantry/v1/consumer_pb.js";
import { Edge, type ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { shardsOf } from "../../../src/cluster/routing/shard-lookup.js";
import type { Lease } from "../../support/history.js";
import { isSettled, seenMessageOf } from "./client.js";
import type { Cluster } from "./cluster.js";
import type { Machine } from "./machine.js";
import { Producer } from "./producer.js";
import { PullStream } from "./pull-stream.js";
import { RemoteLeaders } from "./remote-leaders.js";
import type { Workload } from "./workload.js";

const GROUP = "audit";
const PREFIX = "events.";
const LATER_TOPICS = ["events.b", "eventful", "events.c", "events.d.e"];
const MAX_MESSAGES = 4;
const DRAIN_MS = 60_000;

/** The history knows one topic for each group. */
const groupIn = (topic: string) => `${GROUP} of ${topic}`;

export class PatternConsumer {
  readonly counts = { "later topics": 0, "resumed pulls": 0 };
  private readonly topics: TopicDefinition[] = [];
  private readonly leaders: RemoteLeaders;
  private readonly startEdge: Edge;
  private firstJoinedAtMs = 0n;
  private producing: Promise<void> | undefined;
  private sending = true;
  private valueCount = 0;

  constructor(
    private readonly cluster: Cluster,
    private readonly parts: Pick<Workload, "world" | "client" | "history">,
  ) {
    this.leaders = new RemoteLeaders(cluster, parts.client);
    this.startEdge = parts.world.pick([Edge.EARLIEST, Edge.LATEST, Edge.LATEST]);
  }

  /** Nothing is sent before the consumer has begun, so it is owed every message, whichever start it asks for. */
  async start(): Promise<void> {
    const { world } = this.parts;
    await this.addTopic("events.a");
    const isKnown = ({ roles }: Machine) => roles!.nameServer.topic("events.a");
    await world.until("the first topic", () => this.cluster.brokers.every(isKnown));
    world.spawn(this.consume());
    await world.until("the pattern's pull", () => this.firstJoinedAtMs > 0n);
    world.spawn((this.producing = this.produce()));
  }

  /** Call it once the cluster is well again. */
  async finish(): Promise<void> {
    const { world, client, history } = this.parts;
    this.sending = false;
    await this.producing;
    const dueMs = world.nowMs + DRAIN_MS;
    for (const topic of this.topics) {
      // If a group does not drain, the checker names the messages.
      while (history.groups.has(groupIn(topic.settings!.name)) && world.nowMs < dueMs && !(await this.isDrained(topic)))
        await world.sleep(300);
      history.finalRead(topic.settings!.name, await client.readAll(topic));
    }
  }

  private async isDrained(topic: TopicDefinition): Promise<boolean> {
    const group = this.cluster.nameServer.roles!.nameServer.group(topic.id, GROUP);
    if (!group) return false;
    for (const shard of shardsOf(topic)) {
      const { queues } = await this.parts.client.retry(shard, (api) => api.describeGroup({ topic, group }));
      if (!queues.every(isSettled)) return false;
    }
    return true;
  }

  private async addTopic(name: string): Promise<TopicDefinition> {
    const { cluster } = this;
    const { world, history } = this.parts;
    history.topic(name);
    if (name.startsWith(PREFIX)) history.group(groupIn(name), { topic: name, order: "key" });
    const queues = world.integer(1, 2);
    this.topics.push(await cluster.askNameServer(() => cluster.topic({ name, queues })));
    return this.topics.at(-1)!;
  }

  /** A new topic gets its first messages at once, usually before the consumer has heard of it. */
  private async produce(): Promise<void> {
    const { world } = this.parts;
    const names = [...LATER_TOPICS];
    for (; this.sending; await world.sleep(world.between(0, 1000))) {
      const isNew = names.length > 0 && world.chance(0.25);
      const topic = isNew ? await this.addTopic(names.shift()!) : world.pick(this.topics);
      if (isNew) this.counts["later topics"]++;
      const shard = world.pick(topic.queueShards);
      const drafts = Array.from({ length: world.integer(1, 6) }, () => ({ value: `event-${this.valueCount++}` }));
      await new Producer(this.parts, shard).send(topic, [drafts]);
    }
  }

  /** Now and then the client goes away for a while, so that topics also appear while it has no pull. */
  private async consume(): Promise<never> {
    const { world } = this.parts;
    for (; ; await world.sleep(world.pick([50, 50, 1500]))) {
      const machine = world.pick(this.cluster.brokers);
      if (!machine.roles) continue;
      const stream = this.pull(machine);
      const leavesAtMs = world.nowMs + world.between(1000, 12_000);
      while (!stream.closed && world.nowMs < leavesAtMs) await world.sleep(100);
      stream.process.schedule(0, () => stream.end(undefined, "lost"));
      while (!stream.closed) await world.sleep(100);
      for (const lease of stream.held.values()) lease.ended();
      stream.held.clear();
    }
  }

  private pull(machine: Machine): PullStream<Lease> {
    const { firstJoinedAtMs } = this;
    const request = create(PullRequestSchema, {
      topics: [`${PREFIX}*`],
      group: GROUP,
      start: { place: { case: "edge", value: this.startEdge } },
      concurrency: 2,
      maxMessages: MAX_MESSAGES,
      firstJoinedAtMs,
    });
    if (firstJoinedAtMs > 0n) this.counts["resumed pulls"]++;
    const stream = new PullStream<Lease>(this.cluster, this.leaders, machine, (response) =>
      this.receive(stream, response),
    );
    stream.start(request);
    return stream;
  }

  private receive(
    stream: PullStream<Lease>,
    { topic, topicError, joinedAtMs, withdrawn, messages }: PullResponse,
  ): void {
    const { world, history } = this.parts;
    if (topic === "") this.firstJoinedAtMs ||= joinedAtMs;
    else if (!topic.startsWith(PREFIX)) return world.fail(new Error(`The pattern's pull has joined ${topic}.`));
    if (topicError && !topicError.retryable) world.fail(new Error(`The pull left ${topic}: ${topicError.reason}`));
    for (const lease of stream.withdraw(withdrawn)) lease.ended();
    for (const message of messages) {
      stream.held.set(message.lease, history.deliver(groupIn(topic), "pattern", seenMessageOf(message)));
      world.spawn(this.handle(stream, message));
    }
    if (stream.held.size > MAX_MESSAGES)
      world.fail(new Error(`The pattern's pull holds ${stream.held.size} messages, over its budget.`));
  }

  /** Like the SDK, it repeats an acknowledgement that got no answer. */
  private async handle(stream: PullStream<Lease>, { lease: handle }: ReceivedMessage): Promise<void> {
    const { world } = this.parts;
    await world.sleep(world.pick([1, 1, 400]));
    const ack = stream.held.get(handle)?.ack();
    stream.held.delete(handle);
    for (; ack && !stream.closed; await world.sleep(100)) {
      const answer = await stream.ack(handle);
      if (answer) return answer.stale.length === 0 ? ack.succeeded() : undefined;
    }
  }
}

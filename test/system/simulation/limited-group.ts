// A group with a rate limit or a cap on a simulated cluster, and consumers that are members of all its shards.
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import type { GroupRef, ShardApi } from "../../../src/common/model/shard-api.js";
import type { Shard } from "../../support/lone-shard.js";
import { type GroupInit, incoming, RecordingMember, spansOf } from "../../support/shard-harness.js";
import { Client } from "./client.js";
import type { Cluster } from "./cluster.js";
import { connectBrokers } from "./forwarding.js";
import type { Machine } from "./machine.js";
import type { Process } from "./world.js";

interface Session {
  readonly epoch: number;
  readonly process: Process;
  readonly members: RecordingMember[];
  isOpen: boolean;
}

/** One consumer's handlers, and the jobs that wait for them. */
interface Handlers {
  running: number;
  readonly waiting: (() => Promise<void>)[];
}

export class LimitedGroup {
  /** When each handler started, and on which shard's message. */
  readonly starts: { atMs: number; shard: number }[] = [];
  /** The most messages that the shards' current leaders had leased at one time. */
  inFlightMax = 0;
  handlerMs = (): number => 0;
  failureChance = 0;
  private readonly client: Client;
  private readonly sessions = new Map<number, Session>();
  private readonly consumers: Handlers[];

  private constructor(
    private readonly cluster: Cluster,
    readonly ref: GroupRef,
    members: number,
    private readonly concurrency: number,
  ) {
    this.client = new Client(cluster);
    this.consumers = Array.from({ length: members }, () => ({ running: 0, waiting: [] }));
  }

  /** Its topic has one queue on each shard. */
  static async start(cluster: Cluster, settings: GroupInit, { members = 2, concurrency = 4 } = {}) {
    const topic = await cluster.topic({ name: "paced", queues: cluster.brokers.length });
    const ref = await cluster.group(topic, { name: "partner", backoffMs: [20n], maxAttempts: 1000, ...settings });
    const group = new LimitedGroup(cluster, ref, members, concurrency);
    cluster.world.spawn(connectBrokers(cluster, group.client));
    for (const shard of group.shards) cluster.world.spawn(group.follow(shard));
    return group;
  }

  get shards(): number[] {
    return this.ref.topic.queueShards;
  }

  async send(queue: number, count: number): Promise<void> {
    const { topic } = this.ref;
    const message = incoming(topic, { body: "m", queue });
    for (let left = count; left > 0; left -= 200) {
      const messages = Array.from({ length: Math.min(left, 200) }, () => ({ ...message }));
      await this.client.retry(this.shards[queue]!, (api) => api.send({ topic, messages }));
    }
  }

  async backlog(): Promise<number> {
    const parts = await Promise.all(
      this.shards.map((id) => this.client.retry(id, (api) => api.describeGroup(this.ref))),
    );
    return parts
      .flatMap(({ queues }) => queues)
      .reduce((sum, row) => sum + Number(row.ready + row.inFlight + row.retrying), 0);
  }

  /** The fewest and the most starts in any window of this length between the two times. */
  startsIn(windowMs: number, fromMs: number, untilMs: number): { least: number; most: number } {
    const counts: number[] = [];
    for (let atMs = fromMs; atMs + windowMs <= untilMs; atMs += 97)
      counts.push(this.starts.reduce((sum, one) => sum + Number(one.atMs >= atMs && one.atMs < atMs + windowMs), 0));
    return { least: Math.min(...counts), most: Math.max(...counts) };
  }

  private async follow(shard: number): Promise<never> {
    const { world } = this.cluster;
    const epochAt = (machine: Machine) => machine.replica(shard)?.leader?.epoch ?? 0;
    for (; ; await world.sleep(100)) {
      const newest = this.client.servers(shard).sort((a, b) => epochAt(b) - epochAt(a))[0];
      const old = this.sessions.get(shard);
      if (!newest || (old && (epochAt(newest) < old.epoch || (epochAt(newest) === old.epoch && isLive(old))))) continue;
      if (old) hangUp(old);
      const session = { epoch: epochAt(newest), process: newest.process!, members: [], isOpen: true };
      this.sessions.set(shard, session);
      const joinAll = (api: ShardApi) =>
        Promise.all(this.consumers.map((_, at) => this.join(api, newest, session, at)));
      await this.client.call(newest, shard, joinAll).catch(() => hangUp(session));
    }
  }

  private async join(api: ShardApi, machine: Machine, session: Session, index: number): Promise<void> {
    const { world } = this.cluster;
    const handlers = this.consumers[index]!;
    const member = new RecordingMember(api as Shard, { maxMessages: 10_000 });
    const handle = async (message: ReceivedMessage) => {
      this.starts.push({ atMs: world.nowMs, shard: api.id });
      await world.sleep(this.handlerMs());
      const fails = world.chance(this.failureChance);
      const how = fails
        ? ({ kind: "nack", error: "no", delayMs: 0, giveUp: false } as const)
        : ({ kind: "ack" } as const);
      const settle = (leader: ShardApi) => leader.settle(spansOf([message]), how);
      this.client.call(machine, api.id, settle).catch(() => hangUp(session));
    };
    member.onResponse = ({ messages }) => {
      const live = [...this.sessions.values()].filter(isLive).flatMap(({ members }) => members);
      const inFlight = live.reduce((sum, { chargedMessages }) => sum + chargedMessages, 0);
      this.inFlightMax = Math.max(this.inFlightMax, inFlight);
      world.after(world.latency(1), () => {
        handlers.waiting.push(...messages.map((message) => () => handle(message)));
        this.pump(handlers);
      });
    };
    const options = { id: `member${index}`, name: "", concurrency: this.concurrency, keepsSequence: true };
    member.membership = await api.join(this.ref, options, member);
    session.members.push(member);
    if (session.isOpen) member.membership.wake();
    else member.leave();
  }

  private pump(handlers: Handlers): void {
    while (handlers.running < this.concurrency && handlers.waiting.length > 0) {
      handlers.running++;
      const done = () => {
        handlers.running--;
        this.pump(handlers);
      };
      this.cluster.world.spawn(handlers.waiting.shift()!().then(done));
    }
  }
}

function isLive({ isOpen, process, members }: Session): boolean {
  return isOpen && process.alive && !members.some(({ ended }) => ended);
}

function hangUp(session: Session): void {
  session.isOpen = false;
  session.process.schedule(1, () => session.members.forEach((member) => member.ended ?? member.leave()));
}

// Creates and deletes topics, and grants and revokes rights, under a pattern's pull on three brokers, beside a model of
// what it is owed. For a longer run: GANTRY_MODEL_SEEDS=300 npx vitest run pattern-model
import { create } from "@bufbuild/protobuf";
import { expect, test } from "vitest";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { PrincipalRecordSchema } from "../../../gen/gantry/store/v1/principals_pb.js";
import { Right } from "../../../gen/gantry/v1/access_pb.js";
import { PullRequestSchema, type PullResponse } from "../../../gen/gantry/v1/consumer_pb.js";
import { Edge } from "../../../gen/gantry/v1/message_pb.js";
import { AccessControl } from "../../../src/server/api/access/access-control.js";
import { bodyOf, incoming } from "../../support/shard-harness.js";
import { Client } from "./client.js";
import { Cluster } from "./cluster.js";
import type { Machine } from "./machine.js";
import { PullStream } from "./pull-stream.js";
import { RemoteLeaders } from "./remote-leaders.js";
import { World } from "./world.js";

const SEEDS = Number(process.env.GANTRY_MODEL_SEEDS ?? 3);
const STEPS = 60;
const MATCHING = ["events.a", "events.b", "events.c.d"];
const NAMES = [...MATCHING, "events"];
const MAX_MESSAGES = 3;
const AUDITOR = { name: "auditor", credential: "token" };

class Model {
  readonly steps: string[] = [];
  /** By name: each topic that exists, and its messages that have not been acknowledged. */
  private readonly topics = new Map<string, { topic: TopicDefinition; owed: Set<string> }>();
  private readonly acknowledged = new Set<string>();
  private readonly denied = new Set<string>();
  private readonly client: Client;
  private readonly leaders: RemoteLeaders;
  private stream: PullStream<string> | undefined;
  private firstJoinedAtMs = 0n;
  private bodyCount = 0;

  constructor(
    private readonly world: World,
    private readonly cluster: Cluster,
  ) {
    this.client = new Client(cluster);
    this.leaders = new RemoteLeaders(cluster, this.client);
  }

  async run(): Promise<void> {
    const { world } = this;
    await this.grant(NAMES);
    await this.reconnect();
    for (let count = 0; count < STEPS; count++) {
      const step = world.pick(["send", "send", "send", "delete", "toggleRight", "reconnect", "compare"] as const);
      const name = world.pick(NAMES);
      this.steps.push(`${step} ${name}`);
      await this[step](name);
      await world.sleep(world.pick([0, 2, 30]));
    }
    for (const name of [...this.denied]) await this.toggleRight(name);
    await this.compare();
    expect(this.acknowledged.size).toBeGreaterThan(0);
  }

  /** Creates the topic first, if need be. */
  private async send(name: string): Promise<void> {
    const { world, cluster, topics } = this;
    if (!topics.has(name))
      topics.set(name, { topic: await cluster.topic({ name, queues: world.integer(1, 3) }), owed: new Set() });
    const { topic, owed } = topics.get(name)!;
    const bodies = Array.from({ length: world.integer(1, 5) }, () => `${name} ${this.bodyCount++}`);
    for (const body of bodies) owed.add(body);
    const messages = bodies.map((body) => incoming(topic, { body }));
    await this.client.retry(world.pick(topic.queueShards), (api) => api.send({ topic, messages }));
  }

  private async delete(name: string): Promise<void> {
    const { topic } = this.topics.get(name) ?? {};
    this.topics.delete(name);
    if (topic) await this.cluster.askNameServer((nameServer) => nameServer.deleteTopic(topic.id));
  }

  /** Until every broker has heard of a change, the topic may be delivered or not. */
  private async toggleRight(name: string): Promise<void> {
    const revokes = !this.denied.delete(name);
    await this.grant(NAMES.filter((one) => !this.denied.has(one) && !(revokes && one === name)));
    if (revokes) this.denied.add(name);
  }

  private async grant(names: string[]): Promise<void> {
    const { world, cluster } = this;
    // A pull ends if its principal has no rule left.
    const rules = [...names, "events.spare"].map((topic) => ({ right: Right.CONSUME, topic }));
    const credentials = [{ credential: { id: AUDITOR.credential, principal: AUDITOR.name } }];
    const put = [create(PrincipalRecordSchema, { name: AUDITOR.name, rules, credentials })];
    await cluster.askNameServer(({ principals }) => principals.change(() => ({ result: undefined, put })));
    const hasHeard = ({ roles }: Machine) =>
      roles!.nameServer.principals.records.get(AUDITOR.name)?.rules.length === rules.length;
    await world.until("the rules", () => cluster.brokers.every(hasHeard), 1000, 1);
  }

  private async reconnect(): Promise<void> {
    const { world, cluster, firstJoinedAtMs } = this;
    this.stream?.end();
    const receive = (response: PullResponse) => this.receive(stream, response);
    const machine = world.pick(cluster.brokers);
    const access = new AccessControl(machine.process!, undefined, undefined);
    const stream = new PullStream<string>(cluster, this.leaders, machine, receive, { access, principal: AUDITOR });
    stream.onClose(access.follow(machine.roles!.nameServer.principals));
    const start = { place: { case: "edge", value: Edge.LATEST } } as const;
    const fields = { topics: ["events.*"], group: "audit", start, concurrency: 2, maxMessages: MAX_MESSAGES };
    (this.stream = stream).start(create(PullRequestSchema, { ...fields, firstJoinedAtMs }));
    await world.until("the first pull", () => this.firstJoinedAtMs > 0n);
  }

  private receive(stream: PullStream<string>, response: PullResponse): void {
    const { topic, joinedAtMs, withdrawn, messages } = response;
    const check = (holds: boolean, what: string) => holds || this.world.fail(new Error(`${topic}: ${what}`));
    if (topic === "") this.firstJoinedAtMs ||= joinedAtMs;
    stream.withdraw(withdrawn);
    for (const message of messages) {
      const body = bodyOf(message);
      check(body.startsWith(`${topic} `), `has ${body} of another topic`);
      check(MATCHING.includes(topic) && !this.denied.has(topic), "is not to be delivered");
      check(!this.acknowledged.has(body), `${body} was acknowledged`);
      stream.held.set(message.lease, body);
      this.world.spawn(this.handle(stream, message.lease, topic, body));
    }
    check(stream.held.size <= MAX_MESSAGES, "is over the budget");
  }

  private async handle(stream: PullStream<string>, handle: string, topic: string, body: string): Promise<void> {
    await this.world.sleep(this.world.pick([1, 1, 60]));
    if (stream.closed || !stream.held.delete(handle) || (await stream.ack(handle))?.stale.length !== 0) return;
    this.acknowledged.add(body);
    this.topics.get(topic)?.owed.delete(body);
  }

  private compare(): Promise<void> {
    const owed = () =>
      MATCHING.flatMap((name) => (this.denied.has(name) ? [] : [...(this.topics.get(name)?.owed ?? [])]));
    const what = () => owed().join(", ");
    return this.world.until(what, () => owed().length === 0, 5000);
  }
}

test.each(Array.from({ length: SEEDS }, (_, seed) => seed))("a pattern's pull follows the model, seed %i", (seed) => {
  const world = new World(seed);
  const cluster = new Cluster(world);
  const model = new Model(world, cluster);
  return world
    .run(() => cluster.start().then(() => model.run()))
    .catch((cause: unknown) => {
      throw new Error(`${String(cause)}\nLast steps: ${model.steps.slice(-10).join(", ")}`, { cause });
    });
});

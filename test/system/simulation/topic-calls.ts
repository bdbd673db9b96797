// Requests, replies and timers by key, while faults are injected. They have a topic and checks of their own.
import { create, type DescMessage, type DescMethodUnary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { TopicCalls } from "../../../gen/gantry/peer/v1/topic_calls_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { FindMessagesRequestSchema, MessageState } from "../../../gen/gantry/v1/admin_pb.js";
import { MessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { bodyOf, incoming } from "../../support/shard-harness.js";
import type { Client } from "./client.js";
import type { World } from "./world.js";

const { awaitReply, storeReply, cancelByKey } = TopicCalls.method;
const HOUR_MS = 3_600_000;

function check(holds: boolean, text: string): void {
  if (!holds) throw new Error(text);
}

export class TopicCallsWorkload {
  private readonly finalChecks: (() => Promise<void>)[] = [];

  constructor(
    private readonly parts: { world: World; client: Client },
    private readonly topic: TopicDefinition,
    private readonly shard: number,
  ) {}

  async run(goesOn: () => boolean): Promise<void> {
    const { world } = this.parts;
    for (let number = 0; goesOn(); number++) {
      await (number % 2 === 0 ? this.request(`request-${number}`) : this.timers(`timer-${number}`));
      await world.sleep(world.between(200, 1500));
    }
  }

  /** Call it once the cluster is well again. */
  async finish(): Promise<void> {
    for (const finalCheck of this.finalChecks) await finalCheck();
  }

  /** Two responders race. One reply stands, for ever, and it is the one that was confirmed as the first. */
  private async request(key: string): Promise<void> {
    const { world } = this.parts;
    const { epoch, serial } = await this.send({ idempotencyKey: key, replyByMs: BigInt(world.wallMs + HOUR_MS) });
    const id = { epoch, serial };
    const ask = async (waitMs: number) => {
      const { reply } = await this.call(awaitReply, { id, waitMs });
      return reply && bodyOf(reply);
    };
    const answer = async (body: string) => {
      await world.sleep(world.between(0, 300));
      const message = toBinary(MessageSchema, create(MessageSchema, { body: Buffer.from(body) }));
      return (await this.call(storeReply, { id, message })).duplicate ? undefined : body;
    };
    const claims = await Promise.all([ask(400), answer("one"), answer("two")]);
    this.finalChecks.push(async () => {
      const reply = await ask(0);
      check(reply !== undefined, `The reply to ${key} is lost.`);
      for (const claim of claims) check((claim ?? reply) === reply, `${key} had the replies ${claim} and ${reply}.`);
    });
  }

  /** One timer is far off, and the other races with the cancellation. */
  private async timers(lookupKey: string): Promise<void> {
    const { world, client } = this.parts;
    for (const delayMs of [HOUR_MS, world.integer(1, 300)])
      await this.send({ idempotencyKey: `${lookupKey}-${delayMs}`, lookupKeys: [lookupKey], delayMs: BigInt(delayMs) });
    await world.sleep(world.between(0, 200));
    const cancelled = world.chance(0.7) ? (await this.call(cancelByKey, { lookupKey })).count : undefined;
    this.finalChecks.push(async () => {
      const request = create(FindMessagesRequestSchema, { by: { case: "lookupKey", value: lookupKey } });
      const page = { size: 10, token: "" };
      const { messages } = await client.retry(this.shard, (api) => api.find(this.topic, request, page));
      const isPending = messages.some(({ state }) => state === MessageState.DELAYED);
      const holds = cancelled === undefined ? isPending : !isPending && messages.length + cancelled <= 2;
      check(holds, `${cancelled} timers of ${lookupKey} were cancelled, and ${messages.length} are left.`);
    });
  }

  private async send(fields: Parameters<typeof incoming>[1]): Promise<Receipt> {
    const { topic, shard } = this;
    const message = () => Object.assign(incoming(topic, fields), { queue: topic.queueShards.indexOf(shard) });
    const [outcome] = await this.parts.client.retry(shard, (api) => api.send({ topic, messages: [message()] }));
    if (outcome instanceof GantryError) throw outcome;
    return outcome!;
  }

  private call<Input extends DescMessage, Output extends DescMessage>(
    method: DescMethodUnary<Input, Output>,
    request: MessageInitShape<Input>,
  ) {
    const { topic, shard } = this;
    return this.parts.client.retry(shard, (api) => api.administer(method, { topic }, create(method.input, request)));
  }
}

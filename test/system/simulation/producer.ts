import { randomBytes } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { BatchSequenceSchema } from "../../../gen/gantry/v1/producer_pb.js";
import { TransactionOptionsSchema } from "../../../gen/gantry/v1/transaction_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import { formatMessageId } from "../../../src/common/model/ids.js";
import type { Receipt } from "../../../src/common/model/encoding/send-results.js";
import type { ShardApi } from "../../../src/common/model/shard-api.js";
import type { History } from "../../support/history.js";
import { incoming } from "../../support/shard-harness.js";
import type { Client } from "./client.js";
import type { World } from "./world.js";

export interface Draft {
  value: string;
  bytes?: number;
  orderKey?: string;
  delayMs?: number;
  priority?: number;
  ttlMs?: number;
  /** For the last of a batch: a second topic. */
  topic?: TopicDefinition;
}

export const TRANSACTION = create(TransactionOptionsSchema, {
  group: "payers",
  firstCheckMs: 6000n,
  checkIntervalMs: 30_000n,
  maxChecks: 15,
});

/** Sends numbered batches to one shard, several at a time, and resends them until they are answered. */
export class Producer {
  private readonly id = randomBytes(16);
  private lastNumber = 0;

  constructor(
    private readonly parts: { world: World; client: Client; history: History },
    private readonly shard: number,
  ) {}

  /** One call at a time. Returns the receipts of all the batches, in order. */
  async send(topic: TopicDefinition, batches: Draft[][], half = false): Promise<Receipt[]> {
    const { world, client, history } = this.parts;
    const operations = batches.flat().map(({ value, orderKey, delayMs, ttlMs, topic: own = topic }) => {
      const notBeforeMs = delayMs && world.wallMs + delayMs;
      const producer = this.id.toString("hex");
      return history.send({
        topic: own.settings!.name,
        value,
        orderKey,
        notBeforeMs,
        mayExpire: ttlMs !== undefined,
        half,
        producer,
      });
    });
    const first = this.lastNumber + 1;
    this.lastNumber += batches.length;
    const startMs = world.nowMs;
    let tries = 0;
    const sendOne = (api: ShardApi, drafts: Draft[], index: number) =>
      api.send({
        topic,
        parts: drafts.at(-1)!.topic && [
          { topic, end: drafts.length - 1 },
          { topic: drafts.at(-1)!.topic!, end: drafts.length },
        ],
        messages: drafts.map(({ value, bytes = 0, orderKey, delayMs = 0, priority, ttlMs = 0, topic: own = topic }) =>
          incoming(own, {
            body: value.padEnd(bytes),
            orderKey,
            delayMs: BigInt(delayMs),
            priority,
            ttlMs: BigInt(ttlMs),
          }),
        ),
        transaction: half ? TRANSACTION : undefined,
        sequence: create(BatchSequenceSchema, {
          producer: this.id,
          shard: this.shard,
          number: BigInt(first + index),
          firstPending: BigInt(first),
          resendAgeMs: BigInt(tries > 1 ? Math.ceil(world.nowMs - startMs) : 0),
        }),
      });
    const outcomes = await client.retry(this.shard, (api) => {
      tries++;
      return Promise.all(batches.map((drafts, index) => sendOne(api, drafts, index)));
    });
    return outcomes.flat().map((receipt, index) => {
      if (receipt instanceof GantryError) throw receipt;
      const { queue, offset } = receipt;
      operations[index]!.succeeded({ id: formatMessageId(receipt), queue, offset: offset < 0 ? undefined : offset });
      return receipt;
    });
  }
}

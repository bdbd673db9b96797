// Calls to shards from outside the cluster. Partitions between nodes do not stop them, so a deposed leader gets some.
import { create, fromBinary, type MessageInitShape } from "@bufbuild/protobuf";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import { ReadRequestSchema, ReadResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import type { QueueBacklog } from "../../../gen/gantry/v1/group_pb.js";
import type { ReceivedMessage } from "../../../gen/gantry/v1/message_pb.js";
import { GantryError } from "../../../src/common/model/errors.js";
import type { ShardApi } from "../../../src/common/model/shard-api.js";
import type { SeenMessage } from "../../support/history.js";
import { bodyOf } from "../../support/shard-harness.js";
import type { Cluster } from "./cluster.js";
import type { Machine } from "./machine.js";

const TIMEOUT_MS = 1000;
const PATIENCE_MS = 120_000;

const noAnswer = () => new GantryError("TIMEOUT", "No answer came.", { retryable: true, outcomeUnknown: true });
const notHere = () => new GantryError("NOT_LEADER", "It is not served here.", { retryable: true });

/** A body is a message's value, and then spaces. */
export function seenMessageOf(message: ReceivedMessage): SeenMessage {
  const { id, queue, offset, storedAtMs } = message;
  return { value: bodyOf(message).trimEnd(), id, queue, offset: Number(offset), storedAtMs: Number(storedAtMs) };
}

export function isSettled({ ready, blocked, inFlight, retrying, deferred }: QueueBacklog): boolean {
  return ready + blocked + inFlight + retrying + deferred === 0n;
}

export async function* readFrom(
  shard: Pick<ShardApi, "read">,
  topic: TopicDefinition,
  request: MessageInitShape<typeof ReadRequestSchema> = {},
  signal = new AbortController().signal,
): AsyncGenerator<SeenMessage[]> {
  for await (const encoded of shard.read(topic, create(ReadRequestSchema, request), signal)) {
    const { messages, gaps } = fromBinary(ReadResponseSchema, encoded);
    const damage = gaps.find(({ error }) => error?.code === "DATA_DAMAGED");
    if (damage) throw new Error(`A reader was told of damage: ${damage.error!.reason}`);
    yield messages.map(seenMessageOf);
  }
}

export class Client {
  lostReplyChance = 0;

  constructor(private readonly cluster: Cluster) {}

  /** The brokers that believe that they serve the shard. */
  servers(shard: number): Machine[] {
    return this.cluster.brokers.filter((machine) => machine.replica(shard)?.isServing);
  }

  /** One try. The request takes a while to arrive, and so does the reply, if it does. */
  call<T>(machine: Machine, shard: number, work: (api: ShardApi) => Promise<T>, timeoutMs = TIMEOUT_MS): Promise<T> {
    const { world, network } = this.cluster;
    return new Promise<T>((resolve, reject) => {
      const timer = world.after(timeoutMs, () => reject(noAnswer()));
      const { process } = machine;
      const reply = (settle: () => void) => {
        if (!process!.alive || world.chance(this.lostReplyChance)) return;
        timer.cancel();
        world.after(network.delayMs(), settle);
      };
      const serve = async () => {
        const api = machine.roles?.broker?.shard(shard);
        if (!api) throw notHere();
        return work(api);
      };
      process?.schedule(network.delayMs(), () => {
        serve().then(
          (result) => reply(() => resolve(result)),
          (error: Error) => {
            this.cluster.rejectBug(error);
            reply(() => reject(error));
          },
        );
      });
    });
  }

  /** Tries at whichever broker claims the shard, until it has an answer or a final refusal. */
  async retry<T>(shard: number, work: (api: ShardApi) => Promise<T>): Promise<T> {
    const { world } = this.cluster;
    for (const dueMs = world.nowMs + PATIENCE_MS; world.nowMs < dueMs; await world.sleep(world.between(20, 150))) {
      const servers = this.servers(shard);
      try {
        if (servers.length > 0) return await this.call(world.pick(servers), shard, work);
      } catch (error) {
        if (!(error instanceof GantryError && error.retryable)) throw error;
      }
    }
    throw new Error(`Shard ${shard} gave no answer for ${PATIENCE_MS} ms: ${this.cluster.ailment()}`);
  }

  /** Every message of the topic, from its leaders. */
  async readAll(topic: TopicDefinition): Promise<SeenMessage[]> {
    const all: SeenMessage[] = [];
    for (const shard of new Set(topic.queueShards)) {
      const read = async (api: ShardApi) => {
        const messages: SeenMessage[] = [];
        for await (const some of readFrom(api, topic)) messages.push(...some);
        return messages;
      };
      all.push(...(await this.retry(shard, read)));
    }
    return all;
  }
}

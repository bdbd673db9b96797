import { onTestFinished } from "vitest";
import type { ReceivedMessage } from "../../../../gen/gantry/v1/message_pb.js";
import type { GroupRef } from "../../../../src/common/model/shard-api.js";
import {
  type GroupInit,
  type HarnessOptions,
  type MessageInit,
  ShardHarness,
  type TopicInit,
} from "../../../support/shard-harness.js";

/** A shard on a simulated disk with one topic and one group, closed when the test ends. */
export async function setUp(group: GroupInit = {}, topicInit: TopicInit = {}, options: HarnessOptions = {}) {
  const harness = await ShardHarness.open({ segmentBytes: 16 * 1024 * 1024, ...options });
  onTestFinished(async () => {
    await harness.close();
    for (const failure of harness.failures) throw failure;
  });
  const topic = await harness.topic(topicInit);
  const ref = await harness.group(topic, group);
  const describe = async (of: GroupRef = ref) => {
    await harness.clock.idle();
    return harness.shard.describeGroup(of);
  };
  return {
    harness,
    clock: harness.clock,
    topic,
    ref,
    describe,
    backlog: async (of: GroupRef = ref) => (await describe(of)).queues[0]!,
    send: async (messages: readonly (MessageInit | string)[]) => {
      for (let at = 0; at < messages.length; at += 5000) await harness.send(topic, messages.slice(at, at + 5000));
      await harness.clock.idle();
    },
  };
}

export function times<Item>(count: number, make: (index: number) => Item): Item[] {
  return Array.from({ length: count }, (_, index) => make(index));
}

/** Messages "key/0", "key/1" and so on. */
export function keyed(orderKey: string, count: number): MessageInit[] {
  return times(count, (index) => ({ orderKey, body: `${orderKey}/${index}` }));
}

export const offsetsOf = (messages: readonly ReceivedMessage[]) => messages.map(({ offset }) => Number(offset));
export const ofKey = (key: string, messages: readonly ReceivedMessage[]) =>
  messages.filter(({ orderKey }) => orderKey === key);
export const firstPage = { size: 100, token: "" };

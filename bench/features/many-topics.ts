// The row of a consumer whose backlog is spread over many topics.
import { randomBytes } from "node:crypto";
import type { Client } from "../../src/client/index.js";
import type { Driver } from "../peers/driver.js";
import { inTime } from "../processes.js";
import { ensure } from "../scenario.js";
import { type Job, PATTERN_TOPICS } from "./features.js";

/** Messages a second, from when the consumer has joined. The topics' names begin with `prefix`. */
export async function measureManyTopics(
  client: Client,
  driver: Driver,
  prefix: string,
  job: Omit<Job, "topic" | "group">,
): Promise<number> {
  const { admin } = client;
  const [producer, body] = [client.producer(), randomBytes(job.bodyBytes)];
  const topics = Array.from({ length: PATTERN_TOPICS }, (_, index) => `${prefix}.${index}`);
  const backlog = Array.from({ length: Math.ceil(job.count / PATTERN_TOPICS) }, () => ({ body }));
  for (const name of topics) {
    await admin.createTopic({ name, queues: 3 });
    await producer.sendBatch(name, backlog);
  }
  let perSecond = 0;
  for (const group of ["warm-up", "timed"]) {
    const { messages, seconds } = await inTime(driver.run({ ...job, topic: `${prefix}.*`, group }));
    const groups = await Promise.all(topics.map((topic) => admin.describeGroup({ topic, name: group })));
    const queues = groups.flatMap(({ status }) => status.queues);
    const settled = queues.reduce((sum, { nextOffset, ready, inFlight }) => sum + nextOffset - ready - inFlight, 0);
    ensure(messages > 0 && settled >= messages, `${messages} messages were consumed, and ${settled} settled`);
    perSecond = messages / seconds;
  }
  await Promise.all(topics.map((name) => admin.deleteTopic(name)));
  return perSecond;
}

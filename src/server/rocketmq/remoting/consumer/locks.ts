/** An orderly consumer locks a queue before it pulls it. The queue's shard keeps the lock. */
import { LIMITS } from "../../../../common/model/limits.js";
import { within } from "../../../../common/util/clock.js";
import { checkCount } from "../../../api/checks.js";
import { BROKER_NAME, groupOfRetryTopic } from "../names.js";
import type { Request } from "../request.js";
import type { Answer } from "../service.js";
import { jsonBody } from "../wire/command.js";
import type { ClientGroup } from "./client-group.js";
import type { Clients } from "./clients.js";
import type { ConsumerContext } from "./context.js";
import { checkClientId, checkWhole, objectsIn, textIn } from "./input.js";

/** Clients wait 1 s. */
const ANSWER_MS = 700;
/**
 * A shard keeps a lock for 60 s, and a client trusts an answer for 30 s. So for this long after the shard has confirmed a
 * lock, it can be renewed without the shard. That takes a client through a failover.
 */
const CONFIRMED_MS = 25_000;

export class Locks {
  constructor(
    private readonly context: ConsumerContext,
    private readonly clients: Clients,
  ) {}

  async change(request: Request, release: boolean): Promise<Answer> {
    const body = request.json();
    const group = this.clients.group(request, textIn(body, "consumerGroup"));
    const client = checkClientId(textIn(body, "clientId"));
    const asked = objectsIn(body.mqSet);
    checkCount("mqSet", asked.length, LIMITS.queueLocks, "queues");
    const byTopic = new Map<string, Set<number>>();
    for (const one of asked) {
      const topic = textIn(one, "topic");
      byTopic.set(topic, (byTopic.get(topic) ?? new Set<number>()).add(checkWhole("queueId", one.queueId ?? 0)));
    }
    if (release) await group.commitsDone();
    const held = [...byTopic].map(async ([topic, queues]) => {
      // Retries are leased, so no two clients have the same one.
      const isRetryTopic = groupOfRetryTopic(topic) !== undefined;
      const granted = isRetryTopic
        ? [...queues]
        : await this.changeTopic(request, group, topic, { client, queues: [...queues], release });
      return granted.map((queueId) => ({ brokerName: BROKER_NAME, queueId, topic }));
    });
    const lockOKMQSet = (await Promise.all(held)).flat();
    return release ? {} : { body: jsonBody({ lockOKMQSet }) };
  }

  /** A failure grants nothing and is not thrown, or the client's other topics would lose their locks too. */
  private async changeTopic(
    request: Request,
    group: ClientGroup,
    topic: string,
    change: { client: string; queues: number[]; release: boolean },
  ): Promise<number[]> {
    const { api, clock, directory } = this.context;
    const askedAtMs = clock.monotonicMs();
    try {
      const subscription = group.subscription(request, topic);
      // The client's route may be of a deleted topic with more queues. That must not cost it the queues that exist.
      const queueCount = directory.topic(subscription.name.topic)?.queueShards.length ?? Infinity;
      const existing = { ...change, queues: change.queues.filter((queue: number): boolean => queue < queueCount) };
      const parts = api.offsets.lock(request.principal, subscription.name, existing).map(async ({ queues, held }) => {
        const answer = await within(clock, ANSWER_MS, held).catch((caught: unknown) => group.warn(topic, caught));
        const confirmed = answer && new Set(answer);
        return queues.filter((queue: number): boolean => {
          const position = subscription.position(queue);
          if (confirmed || change.release) position.lockedAtMs = confirmed?.has(queue) ? askedAtMs : undefined;
          return askedAtMs - (position.lockedAtMs ?? -Infinity) < CONFIRMED_MS;
        });
      });
      return (await Promise.all(parts)).flat();
    } catch (caught) {
      group.warn(topic, caught);
      return [];
    }
  }
}

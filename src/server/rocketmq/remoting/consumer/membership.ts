/** Heartbeats, and the list of a group's clients by which they divide the queues. */
import { GantryError } from "../../../../common/model/errors.js";
import { within } from "../../../../common/util/clock.js";
import { Rejection } from "../errors.js";
import { groupOfRetryTopic } from "../names.js";
import type { Request } from "../request.js";
import { type Answer, SILENCE } from "../service.js";
import { RESPONSE } from "../wire/codes.js";
import { jsonBody } from "../wire/command.js";
import type { ClientGroup } from "./client-group.js";
import type { Clients } from "./clients.js";
import type { ConsumerContext } from "./context.js";
import type { StartKind } from "./group-start.js";
import { checkClientId, type JsonObject, objectIn, objectsIn, textIn } from "./input.js";
import { checkedFilter, type Subscription } from "./subscription.js";

/** Clients wait 3 s for these answers, and some close the connection after a timeout. */
const ANSWER_MS = 1500;
const STARTS: ReadonlyMap<unknown, StartKind> = new Map([
  ["CONSUME_FROM_FIRST_OFFSET", "first"],
  ["CONSUME_FROM_TIMESTAMP", "time"],
]);

export class Membership {
  constructor(
    private readonly context: ConsumerContext,
    private readonly clients: Clients,
  ) {}

  /** A subscription that is refused does not fail the heartbeat, which also covers the client's other groups. */
  async heartbeat(request: Request, clientId: string, data: JsonObject): Promise<void> {
    const admissions = objectsIn(data.consumerDataSet).map(async (consumer): Promise<void> => {
      const group = this.clients.group(request, textIn(consumer, "groupName"));
      group.description = {
        clientId: checkClientId(clientId),
        isPush: consumer.consumeType !== "CONSUME_ACTIVELY",
        isBroadcast: consumer.messageModel === "BROADCASTING",
        start: STARTS.get(consumer.consumeFromWhere) ?? "last",
      };
      await Promise.all(this.declare(request, group, objectsIn(consumer.subscriptionDataSet)));
    });
    await within(this.context.clock, ANSWER_MS, Promise.all(admissions));
  }

  /**
   * Gantry has a group for each topic, but the client asks for one list. It gets the clients that have all of its topics,
   * so that no queue goes to a client which does not consume it.
   */
  async consumerList(request: Request): Promise<Answer> {
    const group = this.clients.group(request);
    try {
      const clients = await within(this.context.clock, ANSWER_MS, this.listFor(request, group));
      const known = clients ?? this.knownList(group);
      return { body: jsonBody({ consumerIdList: known }) };
    } catch (caught) {
      // After an error Java keeps its queues, but Go drops them.
      if (request.isFromGo) return SILENCE;
      throw caught;
    }
  }

  checkFilter(request: Request): Answer {
    const subscription = objectIn(request.json().subscriptionData);
    checkedFilter(textIn(subscription, "expressionType", "TAG"), textIn(subscription, "subString", ""));
    return {};
  }

  private declare(request: Request, group: ClientGroup, entries: readonly JsonObject[]): Promise<void>[] {
    const declared = new Set<Subscription>();
    for (const entry of entries) {
      const topic = textIn(entry, "topic");
      if (groupOfRetryTopic(topic) !== undefined) continue;
      try {
        const subscription = group.subscription(request, topic);
        subscription.setFilter(textIn(entry, "expressionType", "TAG"), textIn(entry, "subString", ""));
        declared.add(subscription);
      } catch (caught) {
        group.warn(topic, caught);
      }
    }
    for (const [topic, subscription] of group.subscriptions) {
      if (subscription.isDeclared && !declared.has(subscription) && group.subscriptions.delete(topic))
        subscription.close(false);
      subscription.isDeclared = declared.has(subscription);
      subscription.start.kind = group.description!.start;
    }
    if (group.description!.isBroadcast) return [];
    return [...declared].map((subscription) => this.admit(request, group, subscription).catch(() => undefined));
  }

  /** Lists the client, unless it cannot consume the topic: the others must then have its queues. */
  private async admit({ principal }: Request, group: ClientGroup, subscription: Subscription): Promise<void> {
    try {
      const { name, start } = subscription;
      this.context.access.check(principal, "consume", name);
      if (start.isKnown || subscription.groupExists(principal)) await subscription.ensureGroup(principal);
      subscription.list({ clientId: group.description!.clientId, listChanged: () => group.rebalance() });
    } catch (caught) {
      if (!GantryError.from(caught).retryable) subscription.unlist();
      group.warn(subscription.name.topic, caught);
      throw caught;
    }
  }

  private async listFor(request: Request, group: ClientGroup): Promise<string[]> {
    const declared = [...group.subscriptions.values()].filter(({ isDeclared }) => isDeclared);
    const results = await Promise.allSettled(
      declared.map(async (subscription): Promise<void> => {
        await this.admit(request, group, subscription);
        // A client that gets no queue is a member all the same.
        if (subscription.groupExists(request.principal)) subscription.join(request.principal).catch(() => undefined);
        await subscription.listing?.list.refresh();
      }),
    );
    const refusal = results.find((result) => result.status === "rejected");
    if (refusal && !declared.some(({ listing }) => listing)) throw refusal.reason;
    return this.knownList(group);
  }

  private knownList({ subscriptions, description }: ClientGroup): string[] {
    const lists = [...subscriptions.values()].flatMap(({ listing }) => listing?.list ?? []);
    const [first, ...others] = lists.flatMap(({ clients }) => (clients ? [new Set(clients)] : []));
    if (first && description) {
      const common = [...first].filter((client) => others.every((list) => list.has(client)));
      return [...new Set([...common, description.clientId])].sort();
    }
    const text = "The group's clients are not known yet. They will be after this client's next heartbeat.";
    throw lists.find(({ error }) => error)?.error ?? new Rejection(RESPONSE.systemError, text);
  }
}

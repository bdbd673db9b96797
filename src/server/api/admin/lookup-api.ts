import type { TopicDefinition } from "../../../../gen/gantry/store/v1/definitions_pb.js";
import {
  type FindMessagesRequest,
  type FindOffsetsRequest,
  type FoundMessage,
  FoundMessageSchema,
} from "../../../../gen/gantry/v1/admin_pb.js";
import type { Standing } from "../../../../gen/gantry/v1/group_pb.js";
import { isSenderId } from "../../../common/model/ids.js";
import { queuesOfKey } from "../../../common/model/messages/key-steps.js";
import { textMatcher } from "../../../common/util/text-search.js";
import type { Page, ShardApi } from "../../../common/model/shard-api.js";
import { fieldName, words } from "../../../common/model/wording.js";
import { mergePages } from "../../../cluster/routing/merge-pages.js";
import { askEach, shardsOf } from "../../../cluster/routing/shard-lookup.js";
import type { Principal } from "../access/access.js";
import {
  checkFormat,
  checkKey,
  checkMessageId,
  checkPage,
  checkPosition,
  checkQueue,
  checkQueues,
  checkRange,
  invalidField,
  queuesIn,
  TIME_MS_MAX,
} from "../checks.js";
import type { ApiContext } from "../context.js";
import { textsOf, withBodiesCut } from "./listing.js";

function checkSearchKey(field: string, key: string): void {
  if (key === "") throw invalidField(field, "it is empty", "Give the key to look for.");
  checkKey(field, key);
}

/** Checks what a lookup goes by, and returns the shards that can hold its messages. */
function shardsToSearch(topic: TopicDefinition, { by }: FindMessagesRequest): readonly number[] {
  switch (by.case) {
    case "id": {
      if (isSenderId(by.value)) return shardsOf(topic);
      const { shard } = checkMessageId("id", by.value);
      return shardsOf(topic).filter((id: number): boolean => id === shard);
    }
    case "lookupKey":
      checkSearchKey("lookup_key", by.value);
      return shardsOf(topic);
    case "orderKey":
      checkSearchKey("order_key", by.value);
      return shardsOf(topic, queuesOfKey(by.value, topic));
    case "at":
      checkQueue("at.queue", topic, by.value.queue);
      checkRange("at.offset", by.value.offset);
      return shardsOf(topic, [by.value.queue]);
    case "delayed":
      if (!by.value) throw invalidField("delayed", "it is false", "Set it to true, or look for something else.");
      return shardsOf(topic);
    case undefined:
      throw invalidField("by", "it is missing", "Give an id, a lookup key, an order key, or a queue and an offset.");
  }
}

/** The Admin service's operations that look for messages and offsets. */
export class LookupApi {
  constructor(private readonly context: ApiContext) {}

  async findMessages(
    principal: Principal,
    request: FindMessagesRequest,
  ): Promise<{ messages: FoundMessage[]; nextPageToken: string; damaged: boolean }> {
    const { access, resolver, shards } = this.context;
    checkRange("since_ms", request.sinceMs, 0, TIME_MS_MAX);
    checkRange("until_ms", request.untilMs, 0, TIME_MS_MAX);
    if (request.untilMs > 0n && request.untilMs < request.sinceMs) {
      throw invalidField("until_ms", words`it is before ${fieldName("since_ms")}`, "Swap them, or leave one out.");
    }
    if (request.onlyDelayed && request.by.case !== "lookupKey")
      throw invalidField(
        "only_delayed",
        words`it needs ${fieldName("lookup_key")}`,
        "For every delayed message, set delayed instead.",
      );
    if (request.onlyDelayed) checkFormat(this.context.directory, "Finding delayed messages by lookup key");
    checkKey("search", request.search);
    const topic = resolver.topic(request.topic);
    let damaged = false;
    const { items, nextPageToken } = await mergePages(
      shards,
      shardsToSearch(topic, request),
      FoundMessageSchema,
      checkPage(request),
      async (shard: ShardApi, page: Page) => {
        const part = await shard.find(topic, request, page);
        damaged ||= part.damaged;
        return { items: part.messages, nextPageToken: part.nextPageToken };
      },
    );
    for (const found of items) {
      found.standings = found.standings.filter(({ group }: Standing): boolean =>
        access.allows(principal, "inspect", { topic: request.topic, group }),
      );
    }
    const matches = textMatcher(request.search);
    const messages = items.filter(({ message }) => request.search === "" || matches(message!.id, ...textsOf(message!)));
    return { messages: withBodiesCut(messages, request.bodyBytesMax), nextPageToken, damaged };
  }

  async findOffsets(_: Principal, request: FindOffsetsRequest): Promise<{ offsets: Record<number, bigint> }> {
    const { resolver, shards } = this.context;
    const at = checkPosition("at", request.at);
    const topic = resolver.topic(request.topic);
    checkQueues("at.offsets", topic, queuesIn(at));
    const offsets: Record<number, bigint> = {};
    for (const part of await askEach(shards, shardsOf(topic), (shard: ShardApi) => shard.findOffsets(topic, at))) {
      for (const [queue, offset] of part) offsets[queue] = BigInt(offset);
    }
    return { offsets };
  }
}

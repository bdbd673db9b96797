import { create } from "@bufbuild/protobuf";
import { FindMessagesRequestSchema, type ListTransactionsRequest } from "../../../../gen/gantry/v1/admin_pb.js";
import { ShardCondition } from "../../../../gen/gantry/v1/name_server_pb.js";
import { MessagePreviewSchema, type Transaction, TransactionSchema } from "../../../../gen/gantry/v1/transaction_pb.js";
import { mergePages } from "../../../cluster/routing/merge-pages.js";
import { shardsOf } from "../../../cluster/routing/shard-lookup.js";
import { GantryError } from "../../../common/model/errors.js";
import { checkName } from "../../../common/model/names.js";
import type { Page, ShardApi } from "../../../common/model/shard-api.js";
import { textMatcher } from "../../../common/util/text-search.js";
import type { Principal } from "../access/access.js";
import { checkKey, checkPage } from "../checks.js";
import { viewCluster } from "../cluster/cluster-view.js";
import type { ApiContext } from "../context.js";
import { textsOf } from "./listing.js";

const PREVIEW_BYTES = 1024;
/** Each preview is a read of a whole message, so a page with previews is short, and few are read at once. */
const PREVIEWS_PER_PAGE = 100;
const PREVIEWS_AT_ONCE = 8;

/** The Admin service's listing of undecided transactions. */
export class TransactionApi {
  constructor(private readonly context: ApiContext) {}

  async listTransactions(
    principal: Principal,
    request: ListTransactionsRequest,
  ): Promise<{ transactions: Transaction[]; nextPageToken: string; unavailableShards: number[] }> {
    const { access, resolver, shards, directory } = this.context;
    if (request.group !== "") checkName("transaction group", request.group);
    checkKey("search", request.search);
    const { size, token } = checkPage(request);
    const view = request.allowPartial ? await viewCluster(directory) : undefined;
    const unavailableShards: number[] = [];
    // A shard that cannot commit would keep the call waiting, so it is not asked.
    const skipIfDown = (id: number, caught?: unknown): boolean => {
      const isDown = caught
        ? GantryError.from(caught).retryable
        : view?.conditionOf(directory.shard(id)!) === ShardCondition.UNAVAILABLE;
      if (view && isDown) unavailableShards.push(id);
      return view !== undefined && isDown;
    };
    const { items, nextPageToken } = await mergePages(
      shards,
      request.topic === "" ? shards.shardIds() : shardsOf(resolver.topic(request.topic)),
      TransactionSchema,
      { token, size: request.withPreviews ? Math.min(size, PREVIEWS_PER_PAGE) : size },
      async (shard: ShardApi, page: Page) => {
        const part = await shard.listTransactions(request, page);
        const items = part.transactions.filter(({ topic }) => access.allows(principal, "inspect", { topic }));
        for (const item of items)
          item.otherTopics = item.otherTopics.filter((topic) => access.allows(principal, "inspect", { topic }));
        const readable = items.filter(
          ({ topic }) => request.withPreviews && access.allows(principal, "consume", { topic }),
        );
        while (readable.length > 0)
          await Promise.all(readable.splice(0, PREVIEWS_AT_ONCE).map((one) => this.addPreview(shard, one)));
        return { items, nextPageToken: part.nextPageToken };
      },
      skipIfDown,
    );
    const matches = textMatcher(request.search);
    const transactions = items.filter(
      ({ id, topic, otherTopics, group, preview }) =>
        matches(id, topic, group, ...otherTopics) || (preview && matches(...textsOf(preview))),
    );
    return { transactions, nextPageToken, unavailableShards };
  }

  /** A transaction whose message is damaged, or has just been rolled back, gets none. */
  private async addPreview(shard: ShardApi, transaction: Transaction): Promise<void> {
    const topic = this.context.directory.topic(transaction.topic);
    if (!topic) return;
    const request = create(FindMessagesRequestSchema, {
      topic: transaction.topic,
      by: { case: "id", value: transaction.id },
    });
    const found = await shard.find(topic, request, { size: 1, token: "" }).catch((caught: unknown): undefined => {
      if (GantryError.from(caught).retryable) throw caught;
      return undefined;
    });
    const message = found?.messages[0]?.message;
    if (!message) return;
    const { tag, orderKey, lookupKeys, body } = message;
    // A copy, so that the whole body is not kept for its first bytes.
    const start = Uint8Array.from(body.subarray(0, PREVIEW_BYTES));
    transaction.preview = create(MessagePreviewSchema, {
      tag,
      orderKey,
      lookupKeys,
      body: start,
      bodyBytes: body.length,
    });
  }
}

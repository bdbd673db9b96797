import { create } from "@bufbuild/protobuf";
import type {
  ListDeadLettersRequest,
  PurgeDeadLettersRequest,
  RedriveDeadLettersRequest,
  RetryMessagesRequest,
  SkipMessagesRequest,
} from "../../../../gen/gantry/v1/admin_pb.js";
import {
  type DeadLetter,
  DeadLetterSchema,
  type Selection,
  SelectionSchema,
} from "../../../../gen/gantry/v1/group_pb.js";
import type { GroupRef, Page, ShardApi } from "../../../common/model/shard-api.js";
import { mergePages, stepThrough } from "../../../cluster/routing/merge-pages.js";
import { shardsOf, writeEach } from "../../../cluster/routing/shard-lookup.js";
import type { Principal } from "../access/access.js";
import { checkPage, checkSelection, narrows } from "../checks.js";
import type { ApiContext } from "../context.js";
import { total } from "./topic-api.js";

interface Target {
  readonly ref: GroupRef;
  readonly selection: Selection;
  readonly shardIds: readonly number[];
}

/** The Admin service's operations on failed messages and dead letters. */
export class FailureApi {
  constructor(private readonly context: ApiContext) {}

  async retryMessages(_: Principal, request: RetryMessagesRequest): Promise<{ retried: bigint }> {
    const { ref, selection, shardIds } = this.target(request);
    return {
      retried: total(await writeEach(this.context.shards, shardIds, (shard: ShardApi) => shard.retry(ref, selection))),
    };
  }

  async skipMessages(_: Principal, request: SkipMessagesRequest): Promise<{ skipped: bigint }> {
    const { shards, logger } = this.context;
    const { ref, selection, shardIds } = this.target(request);
    const skipped = total(await writeEach(shards, shardIds, (shard: ShardApi) => shard.skip(ref, selection)));
    logger.info({ topic: request.topic, group: request.group, skipped: Number(skipped) }, "Skipped failed messages");
    return { skipped };
  }

  async listDeadLetters(
    _: Principal,
    request: ListDeadLettersRequest,
  ): Promise<{ deadLetters: DeadLetter[]; nextPageToken: string; damaged: boolean }> {
    const asked =
      request.selection && narrows(request.selection) ? request.selection : create(SelectionSchema, { all: true });
    const { ref, selection, shardIds } = this.target({ ...request, selection: asked });
    let damaged = false;
    const { items, nextPageToken } = await mergePages(
      this.context.shards,
      shardIds,
      DeadLetterSchema,
      checkPage(request),
      async (shard: ShardApi, page: Page) => {
        const part = await shard.listDeadLetters(ref, selection, page);
        damaged ||= part.damaged;
        return { items: part.deadLetters, nextPageToken: part.nextPageToken };
      },
    );
    return { deadLetters: items, nextPageToken, damaged };
  }

  async redriveDeadLetters(
    _: Principal,
    request: RedriveDeadLettersRequest,
  ): Promise<{ redriven: bigint; left: bigint; nextPageToken: string }> {
    const { ref, selection, shardIds } = this.target(request);
    let redriven = 0n;
    let left = 0n;
    const redrive = async (shard: ShardApi, token: string): Promise<string> => {
      const part = await shard.redriveDeadLetters(ref, selection, token);
      redriven += part.redriven;
      left += part.left;
      return part.nextPageToken;
    };
    const nextPageToken = await stepThrough(this.context.shards, shardIds, request.pageToken, redrive);
    return { redriven, left, nextPageToken };
  }

  async purgeDeadLetters(
    _: Principal,
    request: PurgeDeadLettersRequest,
  ): Promise<{ purged: bigint; nextPageToken: string }> {
    const { shards, logger } = this.context;
    const { ref, selection, shardIds } = this.target(request);
    let purged = 0n;
    const purge = async (shard: ShardApi, token: string): Promise<string> => {
      const part = await shard.purgeDeadLetters(ref, selection, token);
      purged += part.purged;
      return part.nextPageToken;
    };
    const nextPageToken = await stepThrough(shards, shardIds, request.pageToken, purge);
    logger.info({ topic: request.topic, group: request.group, purged: Number(purged) }, "Purged dead letters");
    return { purged, nextPageToken };
  }

  private target(request: { topic: string; group: string; selection?: Selection | undefined }): Target {
    const ref = this.context.resolver.group(request.topic, request.group);
    const selection = checkSelection(ref.topic, request.selection);
    return { ref, selection, shardIds: shardsOf(ref.topic, selection.queue === undefined ? [] : [selection.queue]) };
  }
}

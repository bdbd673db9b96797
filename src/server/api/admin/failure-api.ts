import { create } from "@bufbuild/protobuf";
import {
  Admin,
  type CountDeadLettersRequest,
  type ListBlockersRequest,
  type ListDeadLettersRequest,
  type PurgeDeadLettersRequest,
  type RedriveDeadLettersRequest,
  type RetryMessagesRequest,
  type SkipMessagesRequest,
} from "../../../../gen/gantry/v1/admin_pb.js";
import {
  type Blocker,
  BlockerSchema,
  type DeadLetter,
  DeadLetterSchema,
  type Selection,
  SelectionSchema,
} from "../../../../gen/gantry/v1/group_pb.js";
import { commonestErrors, type ErrorTally } from "../../../common/model/reports/error-counts.js";
import type { GroupRef, Page, ShardApi } from "../../../common/model/shard-api.js";
import { mergePages, stepThrough } from "../../../cluster/routing/merge-pages.js";
import { askEach, shardsOf, writeEach } from "../../../cluster/routing/shard-lookup.js";
import type { Principal } from "../access/access.js";
import { checkFormat, checkKey, checkPage, checkSelection, narrows } from "../checks.js";
import type { ApiContext } from "../context.js";
import { total } from "./topic-api.js";
import { withBodiesCut } from "./listing.js";

interface Target {
  readonly ref: GroupRef;
  readonly selection: Selection;
  readonly shardIds: readonly number[];
}

function allByDefault<Request extends { selection?: Selection | undefined }>(request: Request): Request {
  if (request.selection && narrows(request.selection)) return request;
  return { ...request, selection: create(SelectionSchema, { all: true }) };
}

/** The Admin service's operations on failed messages and dead letters. */
export class FailureApi {
  constructor(private readonly context: ApiContext) {}

  async listBlockers(
    _: Principal,
    request: ListBlockersRequest,
  ): Promise<{ blockers: Blocker[]; nextPageToken: string }> {
    const { resolver, shards } = this.context;
    const ref = resolver.group(request.topic, request.group);
    checkKey("search", request.search);
    const list = async (
      shard: ShardApi,
      { size, token }: Page,
    ): Promise<{ items: Blocker[]; nextPageToken: string }> => {
      const part = await shard.administer(Admin.method.listBlockers, ref, {
        ...request,
        pageSize: size,
        pageToken: token,
      });
      return { items: part.blockers, nextPageToken: part.nextPageToken };
    };
    const { items, nextPageToken } = await mergePages(
      shards,
      shardsOf(ref.topic),
      BlockerSchema,
      checkPage(request),
      list,
    );
    return { blockers: items, nextPageToken };
  }

  async retryMessages(_: Principal, request: RetryMessagesRequest): Promise<{ retried: bigint; running: bigint }> {
    const target = this.target(request);
    const { ref, selection, shardIds } = target;
    // Count first: after the retry, the retried messages would be running too.
    const running = await this.countRunning(target);
    const retried = total(
      await writeEach(this.context.shards, shardIds, (shard: ShardApi) => shard.retry(ref, selection)),
    );
    return { retried, running };
  }

  async skipMessages(_: Principal, request: SkipMessagesRequest): Promise<{ skipped: bigint; running: bigint }> {
    const { shards, logger } = this.context;
    const target = this.target(request);
    const { ref, selection, shardIds } = target;
    const skipped = total(await writeEach(shards, shardIds, (shard: ShardApi) => shard.skip(ref, selection)));
    logger.info({ topic: request.topic, group: request.group, skipped: Number(skipped) }, "Skipped failed messages");
    return { skipped, running: await this.countRunning(target) };
  }

  async listDeadLetters(
    _: Principal,
    request: ListDeadLettersRequest,
  ): Promise<{ deadLetters: DeadLetter[]; nextPageToken: string; damaged: boolean }> {
    const { ref, selection, shardIds } = this.target(allByDefault(request));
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
    return { deadLetters: withBodiesCut(items, request.bodyBytesMax), nextPageToken, damaged };
  }

  async countDeadLetters(
    _: Principal,
    request: CountDeadLettersRequest,
  ): Promise<{ count: bigint; errors: ErrorTally[]; nextPageToken: string; damaged: boolean }> {
    const { ref, selection, shardIds } = this.target(allByDefault(request));
    const found = { count: 0n, errors: [] as ErrorTally[], damaged: false };
    const count = async (shard: ShardApi, { token }: Page): Promise<{ items: []; nextPageToken: string }> => {
      const part = await shard.administer(Admin.method.countDeadLetters, ref, {
        ...request,
        selection,
        pageToken: token,
      });
      found.count += part.count;
      found.errors = commonestErrors([...found.errors, ...part.errors]);
      found.damaged ||= part.damaged;
      return { items: [], nextPageToken: part.nextPageToken };
    };
    const page = { size: 1, token: request.pageToken };
    const { nextPageToken } = await mergePages(this.context.shards, shardIds, DeadLetterSchema, page, count);
    return { ...found, nextPageToken };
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

  /** The count only explains a result to the operator, so a failure to get it does not fail the call. */
  private async countRunning({ ref, selection, shardIds }: Target): Promise<bigint> {
    const { directory, shards } = this.context;
    if (!directory.allowsFormat(2)) return 0n;
    return total(await askEach(shards, shardIds, (shard) => shard.countRunning(ref, selection)).catch(() => []));
  }

  private target(request: { topic: string; group: string; selection?: Selection | undefined }): Target {
    const ref = this.context.resolver.group(request.topic, request.group);
    const selection = checkSelection(ref.topic, request.selection);
    // A leader of release 0.1.0 would ignore the field, and act on more messages than were meant.
    if (selection.error !== undefined) checkFormat(this.context.directory, "Selecting by selection.error");
    return { ref, selection, shardIds: shardsOf(ref.topic, selection.queue === undefined ? [] : [selection.queue]) };
  }
}

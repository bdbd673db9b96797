import { INDEXER_VERSION } from "../../../engine/state/records/terms.js";
import type { FollowEnd } from "./follower.js";
import { truncateLog } from "../../../engine/log/transfer/truncate-log.js";
import { replaceLog } from "../../../engine/log/transfer/installing.js";
import { ShardDirectory } from "../../../engine/log/shard-directory.js";
import type { ReplicaMark } from "../replica-mark.js";
import type { ReplicaContext } from "../replica-context.js";
import { setShardAside } from "../repair/set-aside.js";

/** What has to be done to the directory while the copy is closed. */
export type Truncation = Exclude<FollowEnd, { next: "dial" }> | { readonly next: "discard" } | undefined;

export async function truncateOrInstall(
  context: ReplicaContext,
  mark: ReplicaMark,
  surgery: Truncation,
): Promise<void> {
  const { name, directory, disk, logger } = context;
  if (surgery?.next === "cut") {
    await truncateLog(
      { disk, logger, directory, shard: name.shard, indexerVersion: INDEXER_VERSION },
      surgery.position,
    );
  } else if (surgery?.next === "set aside") {
    await mark.remove();
    const keptIn = await setShardAside(disk, directory, `superseded-${surgery.epoch}-${surgery.end}`);
    logger.warn(
      { shard: name.shard, keptIn },
      "A copy from before a forced leader was moved aside, and is filled again",
    );
  } else if (surgery?.next === "discard") {
    await mark.remove();
    await replaceLog(new ShardDirectory(disk, directory, name.shard), (): Promise<void> => Promise.resolve());
    logger.warn({ shard: name.shard }, "An outdated copy was deleted, to make room for its leader's snapshot");
  } else if (surgery) {
    await mark.remove();
    await surgery.seed.install();
    logger.info({ shard: name.shard }, "A copy was started afresh from its leader's snapshot");
  }
}

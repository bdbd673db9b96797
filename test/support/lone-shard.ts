import { GantryError } from "../../src/common/model/errors.js";
import type { SendToShard, ShardApi } from "../../src/common/model/shard-api.js";
import { type HeldDefinitions, ShardEngine, type ShardEngineOptions } from "../../src/engine/shard/shard-engine.js";

export interface Shard extends ShardApi {
  readonly epoch: number;
  definitions(): HeldDefinitions;
  close(): Promise<void>;
}

interface Options extends Omit<ShardEngineOptions, "synced" | "failed"> {
  nextEpoch(lastEpochInLog: number): Promise<number>;
  /** Default: every version is allowed. */
  allowsFormat?(version: number): boolean;
  sendTo?: SendToShard;
  forcedAtEpoch?: number;
  earlierForcedAtEpoch?: number;
  onFailure(error: GantryError): void;
}

/** A shard with one replica and no broker around it: whatever is synced is committed. */
export async function openShard(options: Options): Promise<Shard> {
  let reports = false;
  const engine: ShardEngine = await ShardEngine.open({
    ...options,
    synced: () => engine.commit(engine.log.syncedPosition),
    failed: (error) => void (reports && options.onFailure(error)),
  });
  let closing: Promise<void> | undefined;
  const close = async () => {
    reports = false;
    await engine.drain(new GantryError("UNAVAILABLE", "The broker is shutting down.", { retryable: true }));
    await engine.close();
  };
  try {
    const epoch = await options.nextEpoch(engine.lastEpoch);
    const api = await engine.lead({
      epoch,
      appended: () => undefined,
      allowsFormat: (version) => options.allowsFormat?.(version) ?? true,
      mayRemove: () => true,
      topics: () => [],
      sendTo: options.sendTo,
      forcedAtEpoch: options.forcedAtEpoch ?? 0,
      earlierForcedAtEpoch: options.earlierForcedAtEpoch ?? 0,
    });
    reports = true;
    return { ...api, epoch, definitions: () => engine.definitions(), close: () => (closing ??= close()) };
  } catch (caught) {
    await engine.close().catch(() => undefined);
    throw caught;
  }
}

/** `gantrymq/server`: a real broker inside the caller's own process. */
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { AdjustableClock } from "../common/util/adjustable-clock.js";
import { systemClock, sleep } from "../common/util/clock.js";
import type { Logger } from "../common/util/logger.js";
import { nodeDisk } from "../engine/log/disk/node-disk.js";
import { checkServerOptions, type ServerOptions } from "./config/server-options.js";
import { startNode } from "./node/start-node.js";
import { uint64 } from "../common/model/check.js";

export type { Logger, ServerOptions };

export interface Server {
  /** HOST:PORT, for `connect`. */
  readonly address: string;
  /** The console's URL, if the option `http` was given. */
  readonly url: string | undefined;
  /** HOST:PORT for RocketMQ's gRPC clients, if the option `rocketmq` was given. */
  readonly rocketmq: string | undefined;
  /** HOST:PORT of the name server for RocketMQ's classic clients, if the option `rocketmqRemoting` was given. */
  readonly rocketmqRemoting: string | undefined;
  /** The data directory, as an absolute path. */
  readonly data: string;
  /** Ends every stream and syncs. A temporary directory is removed. Calling it again is harmless. */
  close(): Promise<void>;
  /**
   * Moves the broker's time ahead, past delays, backoffs, check-backs, lease deadlines and retention. Resolves once the
   * timers that became due have fired; wait for their messages as you would otherwise. A restart forgets the move.
   */
  advanceClock(ms: number): Promise<void>;
}

/** Starts a broker, by default on a free loopback port and in a temporary directory. */
export async function startServer(options: ServerOptions = {}): Promise<Server> {
  checkServerOptions(options);
  const data = options.data ?? (await mkdtemp(join(tmpdir(), "gantry-")));
  const removeTemporary = async (): Promise<void> => {
    if (options.data === undefined) await rm(data, { recursive: true, force: true });
  };
  const clock = new AdjustableClock(systemClock);
  const node = await startNode({ ...options, data, disk: nodeDisk, clock }).catch(async (caught: unknown) => {
    await removeTemporary();
    throw caught;
  });
  let closing: Promise<void> | undefined;
  return {
    address: node.address,
    url: node.url,
    rocketmq: node.rocketmq,
    rocketmqRemoting: node.rocketmqRemoting,
    data: node.data,
    close: (): Promise<void> => (closing ??= node.close().finally(removeTemporary)),
    async advanceClock(ms: number): Promise<void> {
      uint64(ms, "The argument of advanceClock");
      clock.advance(ms);
      await sleep(clock, 0);
    },
  };
}

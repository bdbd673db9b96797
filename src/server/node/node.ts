/** What every kind of server process does to start and to stop: its ports, its directory lock and its cleanups. */
import { resolve } from "node:path";
import type { Options, SettingName } from "../config/config-settings.js";
import { HttpFront } from "../http/http-front.js";
import type { Clock } from "../../common/util/clock.js";
import { type Logger, silentLogger } from "../../common/util/logger.js";
import type { PortLimits } from "../../common/rpc/server/limits/admission.js";
import { type Bind, Listener } from "../../common/rpc/server/listener.js";
import { checkSystem, type DirectoryLock, lockDirectory } from "../../engine/log/disk/directory-lock.js";
import type { Disk } from "../../engine/log/disk/disk.js";
import { ReserveFile } from "../../engine/log/disk/reserve-file.js";
import { prepareDirectory } from "../data/data-directory.js";
import { refuseNewerData } from "../data/format-check.js";
import { Monitor } from "./monitor.js";
import { RocketMqPorts } from "./rocketmq-ports.js";
import { type KeyOptions, Security } from "./security.js";

/** What every kind of server process is given. */
export interface CommonOptions extends Options<Exclude<SettingName, `etcd${string}`>>, KeyOptions {
  /** Empty for a name server on etcd, which keeps no files. */
  data: string;
  logger?: Logger | undefined;
  disk: Disk;
  clock: Clock;
  /** Times clients' heartbeats. Default: the system's clock, whatever `clock` does. */
  transportClock?: Clock | undefined;
  /** In place of the stated limits of the gRPC and Remoting ports, which are too high for a test to reach. */
  portLimits?: Partial<PortLimits> | undefined;
  /** Default: a lock in the real file system, which a simulated disk has no use for. */
  lock?: ((directory: string) => Promise<DirectoryLock>) | undefined;
  /** Absent for an embedded server, which shares its thread with the user's program. */
  isCoreBusy?: (() => boolean) | undefined;
  /** Provides the listener for each port. Default: binds it. */
  bind?: Bind | undefined;
  /** For a worker, whose supervisor has checked and locked the data directory: where it keeps its own reserve. */
  workerFolder?: string | undefined;
}

export interface RunningNode {
  /** HOST:PORT, with the port that was really bound. */
  readonly address: string;
  /** The URL of the console, if there is an HTTP port. */
  readonly url: string | undefined;
  /** HOST:PORT of the RocketMQ gateway, if it has one. */
  readonly rocketmq: string | undefined;
  /** HOST:PORT for RocketMQ's classic clients, if it has that port. */
  readonly rocketmqRemoting: string | undefined;
  /** Absolute. */
  readonly data: string;
  /** Ends streams, syncs and unlocks. Calling it again gives the same promise. */
  close(): Promise<void>;
}

export type Cleanup = () => void | Promise<void>;

/** A process that has its port and its data directory. */
export interface Site {
  readonly disk: Disk;
  readonly listener: Listener;
  readonly security: Security;
  readonly rocketmqPorts: RocketMqPorts;
  readonly front: HttpFront | undefined;
  /** Set only with an HTTP port, since the metrics are read there. */
  readonly monitor: Monitor | undefined;
  readonly data: string;
  readonly logger: Logger;
  /** Cleanups run in reverse order of registration. */
  onClose(cleanup: Cleanup): void;
  /** True from before the first cleanup runs. */
  isStopping(): boolean;
}

/** Runs every cleanup in reverse order, and then throws the first failure. */
export async function unwind(cleanups: Cleanup[]): Promise<void> {
  const failures: unknown[] = [];
  for (const cleanup of cleanups.splice(0).reverse()) {
    try {
      await cleanup();
    } catch (caught) {
      failures.push(caught);
    }
  }
  if (failures.length > 0) throw failures[0];
}

/** Binds the port, locks the directory and has `wire` do the rest. If any of it fails, all is undone. */
export async function runNode(options: CommonOptions, wire: (site: Site) => Promise<void>): Promise<RunningNode> {
  const { disk, logger = silentLogger, lock = lockDirectory, bind = Listener.bind, workerFolder } = options;
  const data = options.data && resolve(options.data);
  const cleanups: Cleanup[] = [];
  let isStopping = false;
  const stop = (): Promise<void> => {
    isStopping = true;
    return unwind(cleanups);
  };
  try {
    const { listen = "127.0.0.1:0" } = options;
    const security = await Security.open(options, logger);
    cleanups.push((): void => security.close());
    security.checkListener("--listen", listen);
    const listener = await bind(listen, "--listen");
    cleanups.push((): void => listener.close());
    const front = await HttpFront.open(options, logger, security);
    cleanups.push((): void => front?.close());
    const monitor = front && new Monitor(disk, data);
    cleanups.push((): void => monitor?.close());
    const rocketmqPorts = new RocketMqPorts(options, security, logger);
    cleanups.push((): void => rocketmqPorts.close());
    await rocketmqPorts.bind(bind);
    if (data && !workerFolder) {
      checkSystem();
      await prepareDirectory(disk, data);
      await refuseNewerData(disk, data);
      const held = await lock(data);
      cleanups.push((): Promise<void> => held.release());
    }
    const reserve = data ? new ReserveFile(disk, workerFolder ?? data, options.clock, logger) : undefined;
    cleanups.push(() => reserve?.close());
    const onClose = (cleanup: Cleanup): void => void cleanups.push(cleanup);
    const dataDisk = reserve?.disk ?? disk;
    await wire({
      disk: monitor?.timed(dataDisk) ?? dataDisk,
      listener,
      rocketmqPorts,
      front,
      monitor,
      security,
      data,
      logger,
      onClose,
      isStopping: (): boolean => isStopping,
    });
    await reserve?.keepFilled();
    let closing: Promise<void> | undefined;
    return {
      address: listener.address,
      rocketmq: rocketmqPorts.gateway?.address,
      rocketmqRemoting: rocketmqPorts.remoting?.address,
      url: front?.url,
      data,
      close: (): Promise<void> => (closing ??= stop()),
    };
  } catch (caught) {
    await stop().catch((err: unknown): void => logger.warn({ err }, "Cleanup failed after a failed start"));
    throw caught;
  }
}

/**
 * `gantry serve` and `gantry broker` with several cores. This process has the ports, the lock and the metadata. Its
 * workers have the shards and the connections, so no message passes through it.
 */
import { randomBytes } from "node:crypto";
import { mkdir, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { Registry } from "../../../../gen/gantry/peer/v1/registry_pb.js";
import type { NameServer } from "../../../cluster/nameserver/name-server.js";
import { linkService } from "../../../cluster/peers/grpc-network.js";
import { Listener } from "../../../common/rpc/server/listener.js";
import { type DirectoryLock, lockDirectory } from "../../../engine/log/disk/directory-lock.js";
import { optionOf, SETTING_NAMES } from "../../config/config-settings.js";
import { workersDirectory } from "../../data/data-directory.js";
import { refuseMovedWithoutIdentity } from "../../data/directory-owner.js";
import { type CommonOptions, runNode, type RunningNode, type Site } from "../node.js";
import { startBrokerRole } from "../roles/broker.js";
import { startBothRoles } from "../roles/lone-server.js";
import type { NewHost, Roles } from "../roles/roles.js";
import { type BrokerNodeOptions, placeOf, runBrokerNode } from "../start-node.js";
import { servePrivately } from "./private-port.js";
import type { WorkerSetup } from "./protocol.js";
import { WorkerPool } from "./worker-pool.js";

/** Holds the most cores that the broker has added shards for. */
const MOST_CORES_FILE = "most-cores";

/** Makes a folder for each worker, and frees the reserves of workers that no longer exist. */
async function prepareFolders(data: string, cores: number): Promise<string[]> {
  const parent = workersDirectory(data);
  const folders = Array.from({ length: cores }, (_, index: number): string => join(parent, String(index)));
  for (const folder of folders) await mkdir(folder, { recursive: true, mode: 0o700 });
  for (const name of await readdir(parent))
    if (Number(name) >= cores) await rm(join(parent, name), { recursive: true });
  return folders;
}

/** Adds a shard for each core that the broker has not had before. If the file is lost, a few too many are added. */
async function addShards({ data, logger }: Site, { changes }: NameServer, name: string, cores: number): Promise<void> {
  const file = join(workersDirectory(data), MOST_CORES_FILE);
  const most = Number(await readFile(file, "utf8").catch((): string => "")) || 1;
  if (most >= cores) return;
  let added = 0;
  while (most + added < cores && (await changes.addShardForCore(name, cores))) added++;
  await writeFile(file, `${cores}\n`, { mode: 0o600 });
  if (added > 0) logger.info({ added }, "Added shards for the new cores");
}

class Supervisor {
  private readonly publicPorts: Map<string, Listener> = new Map();
  private lock: DirectoryLock | undefined;

  /** For `runNode`. They keep its ports and its lock, which the workers need. */
  readonly hooks: Pick<CommonOptions, "bind" | "lock"> = {
    bind: async (address: string, flag: string): Promise<Listener> => {
      const listener = await Listener.bind(address, flag);
      this.publicPorts.set(flag, listener);
      return listener;
    },
    lock: async (data: string): Promise<DirectoryLock> => (this.lock = await lockDirectory(data)),
  };

  constructor(private readonly options: CommonOptions & { autoCreateTopics: boolean }) {}

  /** Resolves with the pool once every worker takes connections. */
  async run(
    site: Site,
    startRoles: (newPool: NewHost<WorkerPool>) => Promise<Roles<WorkerPool> & { broker: WorkerPool }>,
  ): Promise<WorkerPool> {
    const { publicPorts, options } = this;
    const { cores = 1, clock, shards, tlsRollout, authRollout } = options;
    const { logger, monitor } = site;
    const folders = await prepareFolders(site.data, cores);
    const bindPrivate = async (): Promise<Listener> => {
      const listener = await Listener.bind("127.0.0.1:0");
      site.onClose((): void => listener.close());
      return listener;
    };
    const own = await bindPrivate();
    const privatePorts = await Promise.all(folders.map(bindPrivate));
    const secret = randomBytes(32).toString("hex");
    const ports = { supervisor: own.address, workers: privatePorts.map(({ address }) => address), secret };
    const settings = this.workerSettings(site);
    // The list of callers that a rollout still admits is kept by one process, and must miss none.
    const oneFront = (tlsRollout ?? authRollout) !== undefined;

    const roles = await startRoles((_, identity, nameServer, metadata): WorkerPool => {
      const setups = folders.map((folder, index): WorkerSetup => ({ index, settings, identity, ports, folder }));
      const pool = new WorkerPool({
        ...{ name: identity.broker, lock: this.lock!, setups, publicPorts, privatePorts, oneFront },
        ...{ metadata, nameServer, monitor, clock, logger },
      });
      site.onClose((): Promise<void> => pool.close());
      return pool;
    });
    servePrivately(site, own, secret, [linkService(Registry, { session: roles.acceptSession })]);
    // Before the name server, which the workers need to hand their shards over.
    site.onClose((): Promise<void> => roles.broker.close());
    await roles.broker.started();
    if (shards === undefined) await addShards(site, roles.nameServer, roles.brokerName!, cores);
    return roles.broker;
  }

  private workerSettings({ data, listener, rocketmqPorts }: Site): WorkerSetup["settings"] {
    const names = SETTING_NAMES.map(optionOf);
    const given = Object.fromEntries(Object.entries(this.options).filter(([name]) => names.includes(name)));
    const http = this.publicPorts.get("--http")?.address ?? "off";
    const { autoCreateTopics } = this.options;
    const [rocketmq, rocketmqRemoting] = [rocketmqPorts.gateway?.address, rocketmqPorts.remoting?.address];
    return { ...given, data, autoCreateTopics, listen: listener.address, http, rocketmq, rocketmqRemoting };
  }
}

/** Like `startNode`. */
export function superviseNode(options: CommonOptions): Promise<RunningNode> {
  const supervisor = new Supervisor({ ...options, autoCreateTopics: options.autoCreateTopics ?? true });
  return runNode({ ...options, ...supervisor.hooks }, async (site: Site): Promise<void> => {
    await refuseMovedWithoutIdentity(site.disk, site.data);
    const place = { ...options, ...site, ...placeOf(options, site) };
    const pool = await supervisor.run(site, (newPool) => startBothRoles(place, newPool));
    await pool.loneShardsServe();
  });
}

/** Like `startBroker`. */
export function superviseBroker(options: BrokerNodeOptions): Promise<RunningNode> {
  const supervisor = new Supervisor({ ...options, autoCreateTopics: options.autoCreateTopics ?? false });
  return runBrokerNode({ ...options, ...supervisor.hooks }, async (site: Site): Promise<void> => {
    const place = { ...options, ...site, ...placeOf(options, site) };
    await supervisor.run(site, (newPool) => startBrokerRole(place, newPool));
  });
}

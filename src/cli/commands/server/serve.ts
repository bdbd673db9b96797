// The three server commands.
import { once } from "node:events";
import { join } from "node:path";
import type { Command } from "commander";
import type { Config, ServerCommand } from "../../../server/config/config-settings.js";
import { localAddressOf } from "../../../common/rpc/address.js";
import { etcdSettingsOf } from "../../../server/config/etcd-settings.js";
import type { CommonOptions } from "../../../server/node/node.js";
import type * as nodes from "../../../server/node/start-node.js";
import { GantryError } from "../../../common/model/errors.js";
import { announce, launcher } from "./announce.js";
import { commandLine } from "../../client.js";
import { addExamples } from "../../options.js";
import { addSettingOptions, type Flags, readSettings } from "./server-settings.js";
import { type ServerStop, serverStop } from "../../stop-signal.js";

type Starters = Pick<typeof nodes, "startNode" | "startBroker" | "startNameServer" | "startEtcdNameServer">;

/** With one core, a server loads nothing of the supervisor. */
async function loadStarters(cores: number = 1): Promise<Starters> {
  const starters = await import("../../../server/node/start-node.js");
  if (cores === 1) return starters;
  const { superviseNode, superviseBroker } = await import("../../../server/node/cores/supervisor.js");
  return { ...starters, startNode: superviseNode, startBroker: superviseBroker };
}

/** What differs between the commands. */
interface Role {
  start(starters: Starters, common: CommonOptions, stop: AbortSignal): Promise<nodes.RunningNode>;
  welcome(node: nodes.RunningNode): string[];
}

const WAITING_NOTE_MS = 1000;

async function run(
  { signal: stop, started }: ServerStop,
  config: Config<"serve"> | Config<"nameserver"> | Config<"broker">,
  role: Role,
): Promise<void> {
  const { data, logLevel, logFormat } = config;
  const [{ createLogger }, starters, { systemClock }, { nodeDisk }, { tuneGarbageCollector }, { watchCoreLoad }] =
    await Promise.all([
      import("../../../server/node/logging.js"),
      loadStarters("cores" in config ? config.cores : 1),
      import("../../../common/util/clock.js"),
      import("../../../engine/log/disk/node-disk.js"),
      import("../../../server/node/gc-tuning.js"),
      import("../../../server/node/core-load.js"),
    ]);
  tuneGarbageCollector();
  const logger = createLogger({ level: logLevel, format: logFormat });
  const common = { ...config, logger, disk: nodeDisk, clock: systemClock, isCoreBusy: watchCoreLoad(systemClock) };
  const node = await role.start(starters, common, stop).catch((error: unknown): undefined => {
    if (stop.aborted && error instanceof GantryError && error.code === "CANCELLED") return undefined;
    throw error;
  });
  if (node) {
    started();
    logger.info({ address: node.address, url: node.url, data }, "Started");
    announce(...role.welcome(node).toSpliced(1, 0, ...(node.url ? [`Console: ${node.url}`] : [])));
    if (node.rocketmq) announce(`RocketMQ clients: ${node.rocketmq}`);
    if (node.rocketmqRemoting) announce(`RocketMQ name server: ${node.rocketmqRemoting}`);
    if (!stop.aborted) await once(stop, "abort");
    logger.info({ signal: stop.reason }, "Stopping");
    await node.close();
  }
  logger.info({}, "Stopped");
}

async function serve(flags: Flags): Promise<void> {
  const stop = serverStop();
  const config = await readSettings("serve", flags);
  await run(stop, config, {
    start: ({ startNode }, common) => startNode(common),
    welcome({ address, data }) {
      const server = localAddressOf(address);
      const tls = config.tlsCert ? ["--tls"] : config.tlsDir ? ["--tls-ca", join(config.tlsDir, "ca.pem")] : [];
      if (config.clusterKey) {
        const bootstrap = commandLine({ server }, "token", "bootstrap", "--cluster-key", config.clusterKey, ...tls);
        return [
          `Gantry is listening on ${address}, with its data in ${data}`,
          `For an admin token: ${launcher()}${bootstrap}`,
        ];
      }
      return [
        `Gantry is listening on ${address}, with its data in ${data}`,
        "Try it from another terminal:",
        `  ${launcher()}${commandLine({ server }, "send", "orders", "hello", ...tls)}`,
        `  ${launcher()}${commandLine({ server }, "consume", "orders", "--group", "billing", "--count", 1, ...tls)}`,
      ];
    },
  });
}

async function nameServer(flags: Flags): Promise<void> {
  const stop = serverStop();
  const config = await readSettings("nameserver", flags);
  const etcd = etcdSettingsOf(config, process.env);
  await run(stop, config, {
    start: ({ startNameServer, startEtcdNameServer }, common, signal) =>
      etcd ? startEtcdNameServer({ ...common, etcd, signal }) : startNameServer(common),
    welcome: ({ address, data }) => [
      `The name server is listening on ${address}, with its data in ${etcd ? "etcd" : data}`,
      "Add brokers with:",
      `  ${launcher()}gantry broker --name NAME --data DIR --nameserver ${localAddressOf(address)} --listen HOST:PORT`,
    ],
  });
}

async function broker(flags: Flags): Promise<void> {
  const stop = serverStop();
  const config = await readSettings("broker", flags);
  const { name, nameServers } = config;
  await run(stop, config, {
    start({ startBroker }, common, signal) {
      const waiting = `Broker ${name} is waiting for its name server at ${nameServers.join(",")}`;
      const timer = setTimeout(() => announce(waiting), WAITING_NOTE_MS);
      return startBroker({ ...common, name, nameServers, signal }).finally(() => clearTimeout(timer));
    },
    welcome: ({ address, data }) => [`Broker ${name} is listening on ${address}, with its data in ${data}`],
  });
}

export function registerServe(program: Command): void {
  const command = (name: ServerCommand, description: string, action: (flags: Flags) => Promise<void>): Command =>
    addSettingOptions(program.command(name).description(description).action(action), name);
  addExamples(
    command("serve", "Run a broker and its name server in one process", serve),
    "gantry serve",
    "gantry serve --data /var/lib/gantry --listen 0.0.0.0:7440 --cluster-key gantry.key --tls-dir tls",
    "gantry serve --config gantry.yaml",
  );
  addExamples(
    command("nameserver", "Run a cluster's name server", nameServer),
    "gantry nameserver --data /var/lib/gantry --listen 0.0.0.0:7440 --cluster-key gantry.key --tls-dir tls",
  );
  addExamples(
    command("broker", "Run one of a cluster's brokers", broker),
    "gantry broker --name a --data ./a --nameserver 127.0.0.1:7440 --listen 127.0.0.1:7450",
    "gantry broker --name b --data /var/lib/gantry --nameserver ns:7440 --listen 0.0.0.0:7440 --advertise b:7440 --cluster-key gantry.key --tls-dir tls",
  );
}

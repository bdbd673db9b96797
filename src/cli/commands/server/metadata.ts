// Commands that write a cluster's metadata themselves, in place of a name server.
import type { Command } from "commander";
import { etcdSettingsOf } from "../../../server/config/etcd-settings.js";
import { checkName } from "../../../common/model/names.js";
import { UsageError } from "../../errors.js";
import { addExamples, argument } from "../../options.js";
import { printResult } from "../../output/output.js";
import { addSettingOptions, type Flags, readSettings } from "./server-settings.js";
import { interruptSignal } from "../../stop-signal.js";
import { shellWord } from "../../../common/model/reports/commands.js";
import { counted } from "../../../common/util/count-text.js";

async function move(flags: Flags): Promise<void> {
  const config = await readSettings("move", flags);
  const etcd = etcdSettingsOf(config, process.env);
  if (!etcd) throw new UsageError("--etcd is required.");
  const { moveMetadata } = await import("../../../server/maintenance/move-metadata.js");
  const { broker, keys } = await moveMetadata(config.data, etcd);
  await printResult({ json: flags.json === true }, { keys, broker: broker ?? null }, [
    `Moved ${counted(keys, "key")} to etcd. Start two or more name servers, with the same etcd settings:`,
    `  gantry nameserver --etcd ${shellWord(etcd.etcd.join(","))}${etcd.etcdPrefix ? ` --etcd-prefix ${shellWord(etcd.etcdPrefix)}` : ""} --listen HOST:PORT`,
    ...(broker === undefined
      ? [
          `Give one of them the old name server's address, and the brokers find them all. ${config.data} is no longer needed.`,
        ]
      : [
          "Then start this directory as a broker, on the address that it had:",
          `  gantry broker --name ${broker} --data ${shellWord(config.data)} --nameserver HOST:PORT,… --listen HOST:PORT`,
        ]),
  ]);
}

function brokerNames(text: string): string[] {
  const names = text.split(",").map((name: string): string => name.trim());
  for (const name of names) checkName("broker", name);
  return names;
}

async function rebuild(options: Flags & { brokers: string[]; without?: string[] }): Promise<void> {
  const signal = interruptSignal();
  const { brokers, without, ...flags } = options;
  const config = await readSettings("nameserver", flags);
  const [{ rebuildMetadata }, { createLogger }, { systemClock: clock }, { nodeDisk: disk }] = await Promise.all([
    import("../../../server/maintenance/rebuild-metadata.js"),
    import("../../../server/node/logging.js"),
    import("../../../common/util/clock.js"),
    import("../../../engine/log/disk/node-disk.js"),
  ]);
  const logger = createLogger({ level: config.logLevel, format: config.logFormat });
  const etcd = etcdSettingsOf(config, process.env);
  const rebuilt = await rebuildMetadata({ ...config, etcd, brokers, without, signal, logger, clock, disk });
  const counts = [
    counted(rebuilt.brokers, "broker"),
    counted(rebuilt.shards, "shard"),
    counted(rebuilt.topics, "topic"),
  ];
  await printResult({ json: flags.json === true }, rebuilt, [
    `Rebuilt the metadata: ${counts.join(", ")}. Start the name server again.`,
  ]);
}

export function registerMetadata(program: Command): void {
  const metadata = program.command("metadata").description("Move a cluster's metadata to etcd, or rebuild it");
  const moving = metadata.command("move").description("Move a stopped server's metadata from its file to etcd");
  addExamples(
    addSettingOptions(moving, "move").option("--json", "print JSON, for scripts").action(move),
    "gantry metadata move --data /var/lib/gantry --etcd etcd1:2379,etcd2:2379,etcd3:2379",
  );
  const rebuilding = metadata
    .command("rebuild")
    .description("Rebuild lost or old metadata from the brokers, in a stopped name server's place")
    .requiredOption("--brokers <name,…>", "every broker of the cluster; it waits for them all", argument(brokerNames))
    .option("--without <name,…>", "brokers that are gone for good, with what only they had", argument(brokerNames));
  addExamples(
    addSettingOptions(rebuilding, "nameserver").option("--json", "print JSON, for scripts").action(rebuild),
    "gantry metadata rebuild --brokers a,b,c --etcd etcd1:2379,etcd2:2379,etcd3:2379 --listen 10.0.0.1:7440",
    "gantry metadata rebuild --brokers a,b --without c --data /var/lib/gantry",
  );
}

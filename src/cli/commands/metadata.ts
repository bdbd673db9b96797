// Commands that write a cluster's metadata themselves, in place of a name server.
import type { Command } from "commander";
import { etcdSettingsOf } from "../../app/etcd-settings.js";
import { UsageError } from "../errors.js";
import { addExamples } from "../options.js";
import { printResult } from "../output.js";
import { counted } from "../text.js";
import { addSettingOptions, type Flags, readSettings } from "./serve.js";

async function move(flags: Flags): Promise<void> {
  const config = await readSettings("move", flags);
  const etcd = etcdSettingsOf(config, process.env);
  if (!etcd) throw new UsageError("--etcd is required.");
  const { moveMetadata } = await import("../../app/move-metadata.js");
  const { broker, keys } = await moveMetadata(config.data, etcd);
  await printResult({ json: flags.json === true }, { keys, broker: broker ?? null }, [
    `Moved ${counted(keys, "key")} to etcd. Start two or more name servers, with the same etcd settings:`,
    `  gantry nameserver --etcd ${etcd.etcd.join(",")}${etcd.etcdPrefix ? ` --etcd-prefix ${etcd.etcdPrefix}` : ""} --listen HOST:PORT`,
    ...(broker === undefined
      ? [
          `Give one of them the old name server's address, and the brokers find them all. ${config.data} is needed no more.`,
        ]
      : [
          "Then start this directory as a broker, on the address that it had:",
          `  gantry broker --name ${broker} --data ${config.data} --nameserver HOST:PORT,… --listen HOST:PORT`,
        ]),
  ]);
}

export function registerMetadata(program: Command): void {
  const metadata = program.command("metadata").description("Move a cluster's metadata to etcd, or rebuild it");
  const moving = metadata.command("move").description("Move a stopped server's metadata from its file to etcd");
  addExamples(
    addSettingOptions(moving, "move").option("--json", "print JSON, for scripts").action(move),
    "gantry metadata move --data /var/lib/gantry --etcd etcd1:2379,etcd2:2379,etcd3:2379",
  );
}

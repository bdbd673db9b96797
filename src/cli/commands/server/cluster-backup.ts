// `gantry backup` of a running cluster, and `gantry restore`.
import { createSecureContext, type SecureContextOptions } from "node:tls";
import { type Command, Option } from "commander";
import { GantryError } from "../../../common/model/errors.js";
import { counted } from "../../../common/util/count-text.js";
import type { ClusterBackup } from "../../../server/maintenance/backup-cluster.js";
import type { RemoteCluster } from "../../../server/maintenance/remote-cluster.js";
import type { RestoredNode } from "../../../server/maintenance/restore-cluster.js";
import { addClientOptions, type ClientOptions, connectionOf } from "../../client.js";
import { CommandError, UsageError } from "../../errors.js";
import { addExamples, nonEmpty } from "../../options.js";
import { note, printResult } from "../../output/output.js";
import { shellWord } from "../../../common/model/reports/commands.js";

const TIMEOUT_MS = 30_000;

interface RestoreOptions extends ClientOptions {
  from: string;
  to?: string;
  broker?: string;
  nameserver?: boolean;
  topic?: string;
  as?: string;
}

async function withRemote<Result>(
  options: ClientOptions,
  use: (remote: RemoteCluster) => Promise<Result>,
): Promise<Result> {
  const { RemoteCluster } = await import("../../../server/maintenance/remote-cluster.js");
  const [addresses, { token, tls, allowPlaintext, timeoutMs = TIMEOUT_MS }] = await connectionOf(options);
  const { serverName, ...pem } = typeof tls === "object" ? tls : { serverName: undefined };
  const secure = tls ? { context: createSecureContext(pem as SecureContextOptions), serverName } : undefined;
  const remote = new RemoteCluster({ addresses, token, tls: secure, allowPlaintext, timeoutMs });
  return use(remote).finally((): void => remote.close());
}

export async function backUpRunning(
  options: ClientOptions & { to: string; clusterKey?: string },
): Promise<ClusterBackup> {
  const { backUpCluster } = await import("../../../server/maintenance/backup-cluster.js");
  const { readClusterKey } = await import("../../../server/data/cluster-key.js");
  const token = options.clusterKey === undefined ? undefined : await readClusterKey(options.clusterKey);
  return withRemote({ ...options, token }, (remote) => backUpCluster(remote, options.to)).catch(
    (caught: unknown): never => {
      if (GantryError.from(caught).code !== "UNAUTHENTICATED") throw caught;
      throw new GantryError("UNAUTHENTICATED", "The cluster key is missing, or is not this cluster's.", {
        hint: "A backup holds every secret, so no token will do. Give --cluster-key the file that the nodes have, if they have one.",
      });
    },
  );
}

function startCommand({ role, name, data }: RestoredNode): string {
  const naming = role === "broker" ? ` --name ${name} --nameserver HOST:PORT` : "";
  return `  gantry ${role} --data ${shellWord(data)}${naming}`;
}

async function restoreNodes(options: RestoreOptions, to: string): Promise<void> {
  const { restoreCluster } = await import("../../../server/maintenance/restore-cluster.js");
  const result = await restoreCluster(options.from, to, options);
  const lead = `Restored ${result.backup}. Start each process with its usual addresses, key and certificates:`;
  await printResult(options, result, lead, result.nodes.map(startCommand));
  if (result.damage.length === 0) return;
  note(...result.damage);
  throw new CommandError("The backup is damaged. Restore an earlier one, or start on this and accept the loss.");
}

async function restoreOneTopic(options: RestoreOptions, name: string): Promise<void> {
  const { restoreTopic } = await import("../../../server/maintenance/restore-topic.js");
  const result = await withRemote(options, (remote) => restoreTopic(remote, options.from, name, options.as));
  const { backup, topic, messages, delayed, groups, deadLetters, undecided } = result;
  await printResult(
    options,
    result,
    `Restored topic ${topic} from ${backup}: ${counted(messages, "message")}, ${counted(delayed, "delayed message")}, ` +
      `${counted(groups, "group")} and ${counted(deadLetters, "dead letter")}.`,
    "The messages have new ids, offsets and stored times.",
    undecided > 0 ? [`Left out: ${counted(undecided, "half message")} with no outcome.`] : [],
  );
}

function restore(options: RestoreOptions): Promise<void> {
  if (options.topic !== undefined) return restoreOneTopic(options, options.topic);
  if (options.to !== undefined) return restoreNodes(options, options.to);
  throw new UsageError(
    "Give --to DIR to restore the whole cluster, or --topic NAME to restore one into a running cluster.",
  );
}

export function registerRestore(program: Command): void {
  const named = (flags: string, help: string, ...conflicts: string[]): Option =>
    new Option(flags, help).argParser(nonEmpty).conflicts(conflicts);
  const command = program
    .command("restore")
    .description("Restore a cluster's data directories, or one topic into a running cluster")
    .requiredOption("--from <dir>", "a backup, or a folder of them for the newest", nonEmpty)
    .addOption(named("--to <dir>", "a new or empty folder for the data directories", "topic", "as"))
    .addOption(named("--broker <name>", "make --to the directory of just this broker", "topic", "nameserver"))
    .addOption(new Option("--nameserver", "make --to the directory of just the name server").conflicts("topic"))
    .addOption(named("--topic <name>", "restore this topic into the cluster at --server"))
    .addOption(named("--as <name>", "with --topic, give it another name"))
    .action(restore);
  addExamples(
    addClientOptions(command),
    "gantry restore --from /backups/gantry --to /var/lib/gantry --broker a",
    "gantry restore --from /backups/gantry --topic orders",
  );
}

import { type Command, Option } from "commander";
import { SETTINGS, variableOf } from "../../../server/config/config-settings.js";
import { formatSize } from "../../../common/model/quantities.js";
import type { DataReport } from "../../../server/maintenance/verify-data.js";
import { confirm, type ConfirmOptions } from "../../output/confirm.js";
import { type ClientOptions, clientOptions } from "../../client.js";
import { CommandError, UsageError } from "../../errors.js";
import { backUpRunning, registerRestore } from "./cluster-backup.js";
import { addExamples, nonEmpty, yesOption } from "../../options.js";
import { note, printResult, table } from "../../output/output.js";
import { addConfigOption, readDataDirectory } from "./server-settings.js";
import { counted } from "../../../common/util/count-text.js";

interface DataOptions {
  data?: string;
  config?: string;
  json?: boolean;
}

type BackupOptions = DataOptions & ClientOptions & { to: string; clusterKey?: string };

async function check(data: string): Promise<DataReport> {
  return (await import("../../../server/maintenance/verify-data.js")).verifyData(data);
}

function reportLines({ shards, findings }: Pick<DataReport, "shards" | "findings">): string[] {
  const rows = shards.map(({ id, segments, records, bytes }) => [id, segments, records, formatSize(bytes)]);
  return [
    ...(rows.length > 0 ? table(["SHARD", "SEGMENTS", "RECORDS", "SIZE"], rows) : []),
    ...findings.map(({ severity, file, text }) => `${severity}: ${file}: ${text}`),
  ];
}

function damageIn({ findings }: Pick<DataReport, "findings">): string {
  return `damage in ${counted(findings.filter(({ severity }) => severity === "damage").length, "place")}`;
}

async function verify(options: DataOptions): Promise<void> {
  const report = await check(await readDataDirectory(options));
  await printResult(options, report, reportLines(report), report.ok ? [`No damage found in ${report.data}`] : []);
  if (report.ok) return;
  throw new CommandError(
    `Found ${damageIn(report)}, and changed nothing. A replica is repaired when its broker starts. Otherwise restore a backup, or accept the loss with: gantry repair`,
  );
}

async function repair(options: DataOptions & ConfirmOptions): Promise<void> {
  const found = await check(await readDataDirectory(options));
  if (found.ok) return printResult(options, { found, done: [], left: [] }, [`Nothing to repair in ${found.data}`]);
  for (const line of reportLines(found)) note(line);
  await confirm(options, `give up what is damaged in ${found.data}, and keep the files that it takes out`);
  const report = await (await import("../../../server/maintenance/repair-data.js")).repairData(found);
  await printResult(
    options,
    { found, ...report },
    report.done,
    report.keptIn ? [`What was taken out is kept in ${report.keptIn}`] : [],
  );
  if (report.left.length > 0) throw new CommandError(report.left.join(" "));
}

function damagedBackup(report: Pick<DataReport, "findings">): CommandError {
  return new CommandError(`The backup is complete, but has ${damageIn(report)}. Keep the older backups.`);
}

async function backUpCluster(options: BackupOptions): Promise<void> {
  if (options.data ?? options.config)
    throw new UsageError("Give either --server, for a whole cluster, or a directory.");
  const report = await backUpRunning(options);
  const ok = report.findings.every(({ severity }) => severity !== "damage");
  const copied = `Copied ${formatSize(report.copiedBytes)}${report.base ? `, and shared the rest with ${report.base}` : ""}`;
  await printResult(
    options,
    { ...report, ok },
    reportLines(report),
    ok ? [`Backed up to ${report.data}, and checked. ${copied}`] : [],
  );
  if (!ok) throw damagedBackup(report);
}

async function backup(options: BackupOptions): Promise<void> {
  if (options.server !== undefined) return backUpCluster(options);
  const from = await readDataDirectory(options);
  const report = await check(
    await (await import("../../../server/maintenance/backup-data.js")).backUpData(from, options.to),
  );
  await printResult(
    options,
    { ...report, from },
    reportLines(report),
    report.ok ? [`Backed up to ${report.data}, and checked. It is a copy of ${from}`] : [],
  );
  if (!report.ok) throw damagedBackup(report);
}

function addDataCommand(program: Command, name: string, description: string): Command {
  const help = `the data directory (default: ${SETTINGS.data.default}, env: ${variableOf("data")})`;
  return addConfigOption(program.command(name).description(description))
    .option("--data <dir>", help)
    .option("--json", "print JSON, for scripts");
}

/** The commands that work on a data directory's files. */
export function registerDataCommands(program: Command): void {
  addExamples(
    addDataCommand(program, "verify", "Check a stopped server's data directory, and change nothing").action(verify),
    "gantry verify --data /var/lib/gantry",
  );
  addExamples(
    addDataCommand(program, "repair", "Get a damaged lone broker going again, and keep what is taken out")
      .addOption(yesOption({ asks: true }))
      .action(repair),
    "gantry repair --data /var/lib/gantry",
  );
  const backingUp = addDataCommand(program, "backup", "Back up a running cluster, or copy one data directory")
    .requiredOption("--to <dir>", "with --server, the folder of the backups; otherwise a new or empty one", nonEmpty)
    .action(backup);
  const key = new Option("--cluster-key <file>", "the file that the nodes have").env("GANTRY_CLUSTER_KEY");
  for (const option of [...clientOptions(), key].filter(
    ({ long }) => !["--json", "--token", "--direct"].includes(long!),
  )) {
    // GANTRY_SERVER must not change what a command without --server backs up.
    if (option.long === "--server")
      Object.assign(option, { envVar: undefined, description: "any node, or several with commas" });
    backingUp.addOption(option.helpGroup("For a whole cluster:"));
  }
  addExamples(
    backingUp,
    "gantry backup --server host-a:7440 --cluster-key gantry.key --tls-ca tls/ca.pem --to /backups/gantry",
    "gantry backup --data /var/lib/gantry --to /backups/monday",
  );
  registerRestore(program);
}

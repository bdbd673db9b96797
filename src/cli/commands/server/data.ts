import type { Command } from "commander";
import { SETTINGS, variableOf } from "../../../server/config/config-settings.js";
import { formatSize } from "../../../server/config/config-values.js";
import type { DataReport } from "../../../server/maintenance/verify-data.js";
import { confirm, type ConfirmOptions } from "../../output/confirm.js";
import { CommandError } from "../../errors.js";
import { addExamples, nonEmpty, yesOption } from "../../options.js";
import { note, printResult, table } from "../../output/output.js";
import { addConfigOption, readDataDirectory } from "./server-settings.js";
import { counted } from "../../../common/util/count-text.js";

interface DataOptions {
  data?: string;
  config?: string;
  json?: boolean;
}

async function check(data: string): Promise<DataReport> {
  return (await import("../../../server/maintenance/verify-data.js")).verifyData(data);
}

function reportLines({ shards, findings }: DataReport): string[] {
  const rows = shards.map(({ id, segments, records, bytes }) => [id, segments, records, formatSize(bytes)]);
  return [
    ...(rows.length > 0 ? table(["SHARD", "SEGMENTS", "RECORDS", "SIZE"], rows) : []),
    ...findings.map(({ severity, file, text }) => `${severity}: ${file}: ${text}`),
  ];
}

function damageIn({ findings }: DataReport): string {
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

async function backup(options: DataOptions & { to: string }): Promise<void> {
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
  if (!report.ok)
    throw new CommandError(`The backup is complete, but has ${damageIn(report)}. Keep the older backups.`);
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
  addExamples(
    addDataCommand(program, "backup", "Copy a data directory consistently, while its server runs")
      .requiredOption("--to <dir>", "a new or empty folder", nonEmpty)
      .action(backup),
    "gantry backup --data /var/lib/gantry --to /backups/monday",
  );
}

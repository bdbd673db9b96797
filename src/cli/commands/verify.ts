import { type Command, Option } from "commander";
import { SETTINGS, variableOf } from "../../app/config-settings.js";
import { formatSize } from "../../app/config-values.js";
import { CommandError } from "../errors.js";
import { addExamples, nonEmpty } from "../options.js";
import { printResult, table } from "../output.js";
import { counted } from "../text.js";

async function verify(options: { data: string; json?: boolean }): Promise<void> {
  const { verifyData } = await import("../../app/verify-data.js");
  const report = await verifyData(options.data);
  const rows = report.shards.map(({ id, segments, records, bytes }) => [id, segments, records, formatSize(bytes)]);
  await printResult(
    options,
    report,
    rows.length > 0 ? table(["SHARD", "SEGMENTS", "RECORDS", "SIZE"], rows) : [],
    report.findings.map(({ severity, file, text }) => `${severity}: ${file}: ${text}`),
    report.ok ? [`No damage found in ${report.data}`] : [],
  );
  if (report.ok) return;
  const damaged = counted(report.findings.filter(({ severity }) => severity === "damage").length, "place");
  throw new CommandError(
    `Found damage in ${damaged}, and changed nothing. Copy the directory before you start a server on it.`,
  );
}

export function registerVerify(program: Command): void {
  const command = program
    .command("verify")
    .description("Check a stopped server's data directory, and change nothing")
    .addOption(
      new Option("--data <dir>", "the data directory")
        .default(SETTINGS.data.default)
        .env(variableOf("data"))
        .argParser(nonEmpty),
    )
    .option("--json", "print JSON, for scripts")
    .action(verify);
  addExamples(command, "gantry verify --data /var/lib/gantry");
}

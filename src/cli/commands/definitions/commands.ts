import type { Command } from "commander";
import { addClientOptions, type ClientOptions } from "../../client.js";
import { addExamples, nonEmpty, yesOption } from "../../options.js";
import type { ApplyOptions } from "./apply.js";

/** The code of `export` and `apply` is loaded on use, since it brings the YAML library and the server's checks. */
export function registerDefinitions(program: Command): void {
  const exporting = program
    .command("export")
    .description("Print topics, groups and principals as YAML, with no secret")
    .action(async (options: ClientOptions) => (await import("./apply.js")).exportDefinitions(options));
  addExamples(addClientOptions(exporting), "gantry export > definitions.yaml");
  const applying = program
    .command("apply")
    .description("Create and update topics, groups and principals from a file")
    .requiredOption("-f, --file <file>", 'YAML or JSON, as gantry export writes it; "-" is stdin', nonEmpty)
    .option("--dry-run", "show the difference, and change nothing")
    .option("--prune", "also delete what the file's sections leave out")
    .addOption(yesOption({ asks: true }))
    .action(async (options: ApplyOptions) => (await import("./apply.js")).applyDefinitions(options));
  addExamples(addClientOptions(applying), "gantry apply -f definitions.yaml --dry-run");
}

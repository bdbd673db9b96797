// Puts command lines through the real command's parser, and runs none of them.
import { loadConfig } from "../../src/server/config/config.js";
import { createProgram } from "../../src/cli/program.js";

const SERVERS = ["serve", "nameserver", "broker"];
/** Where a shell would start `gantry`, and its words up to the next operator or comment. */
const INVOCATION = /(?:^|[|(;&]|\bnpx |\bexec \S+ (?:-- )?) *(?:\w+=\S+ )*gantry ((?:"[^"]*"|'[^']*'|[^|#;&)<>\n])+)/gm;

export function leaves(command) {
  return command.commands.length > 0 ? command.commands.flatMap(leaves) : [command];
}

/** The arguments of each `gantry` in a shell script. */
export function gantryLines(script) {
  return [...script.replaceAll("\\\n", " ").matchAll(INVOCATION)].map((match) => match[1].trim());
}

function silence(command) {
  command.configureOutput({ writeErr: () => undefined }).commands.forEach(silence);
}

/** Rejects if the command would refuse the line's usage, or a server its settings. */
export async function parseLine(line) {
  const program = createProgram();
  silence(program);
  let reached;
  for (const leaf of leaves(program)) leaf.action(() => void (reached = leaf));
  const words = line.match(/(?:"[^"]*"|'[^']*'|\S)+/g).map((word) => word.replace(/"([^"]*)"|'([^']*)'/g, "$1$2"));
  await program.parseAsync(words, { from: "user" });
  if (!reached) throw new Error("It names no command.");
  const { config, ...given } = reached.opts();
  if (!SERVERS.includes(reached.name()) || config) return;
  const flags = Object.fromEntries(Object.entries(given).map(([name, value]) => [name, String(value)]));
  await loadConfig(reached.name(), { flags, environment: {} });
}

// `gantry unsecured`: asks every node who still comes without TLS or a credential.
import type { Command } from "commander";
import type { UnsecuredReport } from "../../../client/index.js";
import { GantryError } from "../../../common/model/errors.js";
import { DEFAULTS } from "../../../common/model/limits.js";
import { isWildcard, parseAddress } from "../../../common/rpc/address.js";
import { addClientOptions, type ClientOptions, withClient } from "../../client.js";
import { CommandError } from "../../errors.js";
import { addExamples, duration } from "../../options.js";
import { printResult, table } from "../../output/output.js";

const WITHIN_MS = 300_000;
const WORDS = { tls: "TLS", credential: "a credential" } as const;

type NodeReport = { node: string } & (UnsecuredReport | { error: string });

async function nodesOf(options: ClientOptions): Promise<string[]> {
  const given = (options.server ?? DEFAULTS.address).split(",");
  if (options.direct === false) return given;
  const { brokers, nameServers } = await withClient(options, ({ admin }) => admin.describeCluster());
  // Only a lone server has an address such as 0.0.0.0, and it is the one that was given.
  const others = [...brokers, ...nameServers].filter(({ address }) => !isWildcard(parseAddress(address).host));
  return [...new Set([...given, ...others.map(({ address }) => address)])];
}

async function ask(node: string, options: ClientOptions, withinMs: number): Promise<NodeReport> {
  try {
    const aimed = { ...options, server: node, direct: false };
    return { node, ...(await withClient(aimed, ({ access }) => access.listUnsecuredCallers({ withinMs }))) };
  } catch (caught) {
    return { node, error: GantryError.from(caught).reason };
  }
}

function stateOf(report: NodeReport): string {
  if ("error" in report) return `unknown: ${report.error}`;
  const off = (["tls", "credential"] as const).filter((lack) => report[lack] === "off");
  const rolling = (["tls", "credential"] as const).filter((lack) => report[lack] === "optional");
  const parts = [
    ...off.map((lack) => `does not ask for ${WORDS[lack]}, and so lists nobody for it`),
    ...rolling.map((lack) => `admits callers without ${WORDS[lack]} (watched since ${report.since.toISOString()})`),
    ...(report.overflowed ? ["has seen more callers than it lists"] : []),
  ];
  return parts.join("; ") || "requires TLS and a credential";
}

async function unsecured({ within = WITHIN_MS, ...options }: ClientOptions & { within?: number }): Promise<void> {
  const nodes = await Promise.all((await nodesOf(options)).map((node) => ask(node, options, within)));
  const rows = nodes.flatMap((report) =>
    ("callers" in report ? report.callers : []).map(({ host, lacks, via, open, lastSeenAt }) => [
      ...[report.node, host, WORDS[lacks], via, open, lastSeenAt.toISOString()],
    ]),
  );
  await printResult(
    options,
    { nodes },
    nodes.map((report) => `${report.node}: ${stateOf(report)}`),
    rows.length > 0 ? table(["NODE", "CALLER", "LACKS", "VIA", "OPEN", "LAST SEEN"], rows) : ["No caller is listed."],
  );
  if (rows.length > 0) throw new CommandError("These callers would be refused once the rollout ends.");
  if (nodes.some((report) => "error" in report)) throw new CommandError("Some nodes did not answer.");
}

export function registerUnsecured(program: Command): void {
  const command = program
    .command("unsecured")
    .description("During a rollout, list who still comes without TLS or a credential")
    .option("--within <duration>", "leave out callers that have been gone for longer; default 5m", duration);
  addExamples(addClientOptions(command).action(unsecured), "gantry unsecured --within 1h");
}

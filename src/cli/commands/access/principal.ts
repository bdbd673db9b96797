import type { Command } from "commander";
import { formatSize } from "../../../common/model/quantities.js";
import type { Principal, Right, Rule } from "../../../client/index.js";
import { type ClientOptions, addClientOptions, commandLine, withClient } from "../../client.js";
import { type ConfirmOptions, confirm } from "../../output/confirm.js";
import { UsageError } from "../../errors.js";
import {
  addExamples,
  addVerb,
  choice,
  integer,
  listOf,
  nonEmpty,
  nonEmptyList,
  orUnlimited,
  size,
  yesOption,
} from "../../options.js";
import { note, printListing, printResult, table } from "../../output/output.js";
import { CREDENTIAL_HEADINGS, credentialRow } from "./credential.js";
import { formatCount } from "../../../common/util/count-text.js";

interface RuleOptions extends ClientOptions {
  topic?: string[];
  group?: string[];
  cluster?: boolean;
}

function rightList(text: string): Right[] {
  return listOf(choice<Right>("inspect", "send", "consume", "admin"))(nonEmpty(text));
}

function rulesOf(rights: Right[], { topic: topics, group: groups, cluster }: RuleOptions): Rule[] {
  if (cluster && !topics && !groups) return rights.map((right) => ({ right, cluster }));
  if (cluster || !topics) throw new UsageError("Give either --topic, with or without --group, or --cluster.");
  return rights.flatMap((right) =>
    topics.flatMap((topic): Rule[] =>
      groups && (right !== "send" || rights.length === 1)
        ? groups.map((group) => ({ right, topic, group }))
        : [{ right, topic }],
    ),
  );
}

function ruleLines({ name, rules }: Pick<Principal, "name" | "rules">): string[] {
  if (rules.length === 0) return [`Principal ${name} has no rules, and may do nothing.`];
  const rows = rules.map(({ right, topic, group }) => [right, topic ?? "(the cluster)", group]);
  return [`Principal ${name} has these rules:`, ...table(["RIGHT", "TOPIC", "GROUP"], rows)];
}

function quotaLine({ name, quota }: Principal): string {
  const { messagesPerSecond: messages, bytesPerSecond: bytes } = quota ?? {};
  const rates = [messages && `${formatCount(messages)} messages`, bytes && formatSize(bytes)].filter(Boolean);
  return `Principal ${name} ${quota ? `may send ${rates.join(" and ")} a second through each node` : "has no quota"}.`;
}

async function setQuota(name: string, options: ClientOptions & { messages?: number; bytes?: number }): Promise<void> {
  const { messages: messagesPerSecond, bytes: bytesPerSecond } = options;
  if ((messagesPerSecond ?? bytesPerSecond) === undefined) throw new UsageError("Give --messages, --bytes or both.");
  const principal = await withClient(options, ({ access }) =>
    access.setQuota({ name, messagesPerSecond, bytesPerSecond }),
  );
  await printResult(options, principal, quotaLine(principal));
}

async function create(name: string, options: ClientOptions): Promise<void> {
  const principal = await withClient(options, ({ access }) => access.createPrincipal({ name }));
  await printResult(options, principal, `Created principal ${name}.`);
  const grant = commandLine(options, "principal", "grant", name, "send", "--topic", "TOPIC");
  if (!options.json) note(`Next: ${grant}`, `Then: ${commandLine(options, "token", "create", name)}`);
}

function list(options: ClientOptions): Promise<void> {
  return withClient(options, ({ access }) =>
    printListing(options, access.listPrincipals(), {
      headings: ["NAME", "RULES", "CREDENTIALS"],
      row: ({ name, rules, credentials }) => [name, rules.length, credentials.length],
      json: (principal) => principal,
      empty: "There are no principals.",
    }),
  );
}

async function describe(name: string, options: ClientOptions): Promise<void> {
  const principal = await withClient(options, ({ access }) => access.describePrincipal(name));
  const rows = principal.credentials.map(credentialRow);
  const credentials = rows.length > 0 ? table(CREDENTIAL_HEADINGS, rows) : "It has no credentials.";
  await printResult(
    options,
    principal,
    ruleLines(principal),
    "",
    credentials,
    ...(principal.quota ? ["", quotaLine(principal)] : []),
  );
}

async function change(kind: "grant" | "revoke", name: string, rights: Right[], options: RuleOptions): Promise<void> {
  const asked = { name, [kind]: rulesOf(rights, options) };
  const principal = await withClient(options, ({ access }) => access.updatePrincipal(asked));
  await printResult(options, principal, ruleLines(principal));
}

async function remove(name: string, options: ClientOptions & ConfirmOptions): Promise<void> {
  await confirm(options, `delete principal ${name}, revoke its credentials and end its streams`);
  await withClient(options, ({ access }) => access.deletePrincipal(name));
  await printResult(options, { name, deleted: true }, `Deleted principal ${name}.`);
}

async function whoAmI(options: ClientOptions): Promise<void> {
  const principal = await withClient(options, ({ access }) => access.whoAmI());
  await printResult(options, principal, ruleLines(principal));
}

export function registerPrincipal(program: Command): void {
  const principal = program
    .command("principal")
    .alias("principals")
    .description("Manage principals, and what they may do");
  addExamples(
    principal,
    "gantry principal create shop",
    "gantry principal grant shop send --topic 'orders.*'",
    "gantry token create shop",
  );
  const verb = addVerb.bind(undefined, principal);
  const ruleVerb = (kind: "grant" | "revoke", description: string): Command =>
    verb(`${kind} <name>`, description, `${kind} billing consume --topic orders --group 'billing*'`)
      .argument("<rights>", "inspect, send, consume or admin; several with commas", rightList)
      .option("-t, --topic <pattern>", "on these topics: names, or prefixes followed by *", nonEmptyList)
      .option("-g, --group <pattern>", "only in these of their groups; send is not narrowed", nonEmptyList)
      .option("--cluster", "on everything, brokers and principals too; for admin and inspect")
      .addOption(yesOption({ asks: false }))
      .action((name: string, rights: Right[], options: RuleOptions) => change(kind, name, rights, options));

  verb("create <name>", "Create a principal, with no rights yet", "create billing").action(create);
  verb("list", "List principals", "list").alias("ls").action(list);
  verb("describe <name>", "Show a principal's rules and credentials", "describe billing").action(describe);
  ruleVerb("grant", "Add rules");
  ruleVerb("revoke", "Take rules away, and end the streams that relied on them");
  verb("quota <name>", "Limit how fast a principal may send", "quota shop --messages 5000 --bytes 10MiB")
    .option("--messages <count>", "messages a second, or unlimited", orUnlimited(integer))
    .option("--bytes <size>", "bytes a second, or unlimited", orUnlimited(size))
    .addOption(yesOption({ asks: false }))
    .action(setQuota);
  verb("delete <name>", "Delete a principal and its credentials", "delete billing --yes")
    .addOption(yesOption({ asks: true }))
    .action(remove);
  principal.commands.forEach(addClientOptions);
  const self = program.command("whoami").description("Show your own principal and its rules").action(whoAmI);
  addClientOptions(addExamples(self, "gantry whoami"));
}

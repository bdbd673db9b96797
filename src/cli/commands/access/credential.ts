// The commands for the three kinds of credential.
import { type Command, Option } from "commander";
import type { Access, Credential, CredentialSettings, Rule } from "../../../client/index.js";
import { GantryError } from "../../../common/model/errors.js";
import { type ClientOptions, addClientOptions, withClient } from "../../client.js";
import { type ConfirmOptions, confirm } from "../../output/confirm.js";
import { addExamples, addVerb, inRange, nonEmpty, yesOption } from "../../options.js";
import { type Cell, fields, note, printListing, printResult } from "../../output/output.js";
import { registerUnsecured } from "./unsecured.js";

type Kind = Credential["kind"];

interface CreateOptions extends ClientOptions {
  note?: string;
  /** In milliseconds. */
  expiresIn?: number;
}

function settingsOf(principal: string, { note, expiresIn }: CreateOptions): CredentialSettings {
  return { principal, note, expiresInMs: expiresIn };
}

function expiresOption(): Option {
  return new Option("--expires-in <duration>", "refuse it after this long; default never").argParser(
    inRange({ unit: "duration", min: 1 }),
  );
}

export const CREDENTIAL_HEADINGS: readonly string[] = [
  "ID",
  "KIND",
  "PRINCIPAL",
  "CREATED",
  "EXPIRES",
  "CERTIFICATE NAME",
  "NOTE",
];

export function credentialRow({
  id,
  kind,
  principal,
  createdAt,
  expiresAt,
  certificateName,
  note,
}: Credential): Cell[] {
  const expires = expiresAt && `${expiresAt.toISOString()}${expiresAt <= new Date() ? " (expired)" : ""}`;
  return [id, kind, principal, createdAt.toISOString(), expires ?? "never", certificateName, note];
}

/** Only the token goes to stdout, so that a script can capture it. */
async function printToken(options: ClientOptions, created: Credential & { token: string }): Promise<void> {
  await printResult(options, created, created.token);
  if (!options.json) note(`This is token ${created.id} of principal ${created.principal}. It is shown only once.`);
  if (!options.json && created.expiresAt) note(`It expires at ${created.expiresAt.toISOString()}.`);
}

async function bootstrap(options: CreateOptions & { clusterKey: string; principal: string }): Promise<void> {
  const { readClusterKey } = await import("../../../server/data/cluster-key.js");
  const name = options.principal;
  const rules: Rule[] = [{ right: "admin", cluster: true }];
  const created = await withClient(
    { ...options, token: await readClusterKey(options.clusterKey) },
    async ({ access }) => {
      await access.createPrincipal({ name, rules }).catch((caught: unknown) => {
        const { code } = GantryError.from(caught);
        if (code === "PRINCIPAL_EXISTS") return access.updatePrincipal({ name, grant: rules });
        if (code !== "UNAUTHENTICATED") throw caught;
        throw new GantryError(code, "The server has another cluster key.", {
          hint: "Give the file that it was started with.",
        });
      });
      return access.createToken(settingsOf(name, { ...options, note: "bootstrap" }));
    },
  );
  await printToken(options, created);
}

async function createToken(principal: string, options: CreateOptions): Promise<void> {
  await printToken(
    options,
    await withClient(options, ({ access }) => access.createToken(settingsOf(principal, options))),
  );
}

async function createAccessKey(principal: string, options: CreateOptions): Promise<void> {
  const created = await withClient(options, ({ access }) => access.createAccessKey(settingsOf(principal, options)));
  await printResult(options, created, fields({ "Access key": created.id, Secret: created.secret }));
  if (!options.json) note("The secret is shown only once.");
}

async function addCertificate(principal: string, certificateName: string, options: CreateOptions): Promise<void> {
  const settings = { ...settingsOf(principal, options), certificateName };
  const added = await withClient(options, ({ access }) => access.addCertificate(settings));
  await printResult(
    options,
    added,
    `Certificates named ${certificateName} now stand for ${principal}. The id is ${added.id}.`,
  );
}

async function* credentialsOf(access: Access, kind: Kind, name: string | undefined): AsyncGenerator<Credential> {
  for await (const { credentials } of name ? [await access.describePrincipal(name)] : access.listPrincipals()) {
    yield* credentials.filter((credential) => credential.kind === kind);
  }
}

function list(kind: Kind, principal: string | undefined, options: ClientOptions): Promise<void> {
  return withClient(options, ({ access }) =>
    printListing(options, credentialsOf(access, kind, principal), {
      headings: CREDENTIAL_HEADINGS,
      row: credentialRow,
      json: (credential) => credential,
      empty: `There are no ${kind.replace("-", " ")}s.`,
    }),
  );
}

async function revoke(id: string, options: ClientOptions & ConfirmOptions): Promise<void> {
  // The question does not quote the id, because the user may have typed the token itself.
  await confirm(options, "revoke this credential for good, and end its streams");
  const revoked = await withClient(options, ({ access }) => access.revokeCredential(id));
  await printResult(options, revoked, `Revoked ${revoked.kind} ${revoked.id} of principal ${revoked.principal}.`);
}

function addClientVerb(parent: Command, usage: string, description: string, example: string): Command {
  return addClientOptions(addVerb(parent, usage, description, example));
}

function addKind(program: Command, kind: Kind, description: string, addCreate: (parent: Command) => Command): Command {
  const parent = addExamples(program.command(kind).alias(`${kind}s`).description(description), `gantry ${kind} list`);
  addCreate(parent).option("--note <text>", "what it is for").addOption(expiresOption());
  addClientVerb(parent, "list [principal]", "List them, without their secrets", "list")
    .alias("ls")
    .action((principal: string | undefined, options: ClientOptions) => list(kind, principal, options));
  addClientVerb(parent, "revoke <id>", "Revoke one, and end its streams", "revoke 5f1d0c9a7be34c21 --yes")
    .addOption(yesOption({ asks: true }))
    .action(revoke);
  return parent;
}

export function registerCredentials(program: Command): void {
  registerUnsecured(program);
  const token = addKind(program, "token", "Make and revoke tokens", (parent) =>
    addClientVerb(parent, "create <principal>", "Make a token, and print it once", "create shop").action(createToken),
  );
  addClientVerb(token, "bootstrap", "Make an admin token with the cluster key", "bootstrap --cluster-key gantry.key")
    .addOption(
      new Option("--cluster-key <file>", "the file that the servers have")
        .env("GANTRY_CLUSTER_KEY")
        .makeOptionMandatory(),
    )
    .option("--principal <name>", "who gets admin on the cluster; made if it is new", nonEmpty, "admin")
    .addOption(expiresOption())
    .action(bootstrap);
  addKind(program, "access-key", "Make and revoke access keys, for RocketMQ's clients", (parent) =>
    addClientVerb(parent, "create <principal>", "Make an access key, and print its secret once", "create shop").action(
      createAccessKey,
    ),
  );
  addKind(program, "certificate", "Say which client certificates stand for which principals", (parent) =>
    addClientVerb(
      parent,
      "add <principal> <name>",
      "Accept certificates with this common or alternative name",
      "add shop shop.example.com",
    ).action(addCertificate),
  );
}

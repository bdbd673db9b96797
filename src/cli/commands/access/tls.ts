import type { Command } from "commander";
import type { CertificateRequest } from "../../../server/data/tls-directory.js";
import { CERTIFICATE_DAYS } from "../../../common/rpc/certificates.js";
import { addVerb, inRange, nonEmpty, nonEmptyList } from "../../options.js";
import { fields, printResult } from "../../output/output.js";
import { shellWord } from "../../../common/model/reports/commands.js";

async function init(options: CertificateRequest & { out: string; json?: boolean }): Promise<void> {
  const { nodeFiles, writeCertificate } = await import("../../../server/data/tls-directory.js");
  const written = await writeCertificate(options.out, options);
  const { ca, caKey, cert, key, hosts, expiresAt, newAuthority } = written;
  const flags =
    cert === nodeFiles(options.out).cert
      ? ["--tls-dir", options.out]
      : ["--tls-ca", ca, "--tls-cert", cert, "--tls-key", key];
  await printResult(
    options,
    written,
    fields({
      Authority: `${ca} (${newAuthority ? "new" : "as before"})`,
      Certificate: cert,
      Key: key,
      Hosts: hosts.join(", "),
      Expires: expiresAt.toISOString(),
    }),
    "",
    `Start servers with: ${flags.map(shellWord).join(" ")}`,
    `Give clients:       --tls-ca ${shellWord(ca)}`,
    `Keep ${caKey} to yourself: it signs further certificates, and no server needs it.`,
  );
}

export function registerTls(program: Command): void {
  const tls = program.command("tls").description("Make a private authority and certificates for TLS");
  addVerb(
    tls,
    "init",
    "Write a certificate for the nodes, and an authority unless the folder has one",
    "init --out tls --hosts gantry.example.com,10.0.0.1",
    "init --out tls --hosts broker-d --name broker-d",
    "init --out tls --hosts gantry.example.com,10.0.0.1,10.0.0.2 --renew",
  )
    .requiredOption("--out <dir>", "the folder to write to", nonEmpty)
    .requiredOption("--hosts <name,…>", "every name and IP address that the nodes are dialled by", nonEmptyList)
    .option("--name <name>", "write NAME.pem and NAME.key, for one node or client; default node")
    .option(
      "--days <n>",
      `how long the certificate is valid; default ${CERTIFICATE_DAYS}`,
      inRange({ unit: "count", min: 1, max: CERTIFICATE_DAYS }),
    )
    .option("--renew", "replace the certificate and its key, and keep the authority")
    .option("--json", "print JSON, for scripts")
    .action(init);
}

// Starts every server command that the docs show, as it is typed there.
import { expect, it } from "vitest";
import { describeWith } from "../../support/outside-programs.js";
import { Machines } from "./machines.js";
import { blocksOf } from "./pages.js";

const SERVER_COMMAND = /\bgantry (serve|nameserver|broker|cluster local|metadata)\b/;

/** These pages list separate examples in one block, so each server command is run alone. */
const EXAMPLE_LISTS = ["docs/cli.md", "docs/disks.md"];

const ETCD = "etcd --data-dir /var/lib/etcd --advertise-client-urls";
const PLAIN_ETCD = `# On etcd1\n${ETCD} http://e1:2379 --listen-client-urls http://0.0.0.0:2379`;
const TLS_ETCD = `# On etcd1
gantry tls init --out etcd-tls --hosts etcd1,etcd2,etcd3 && cp etcd-tls/ca.pem etcd-ca.pem
${ETCD} https://etcd1:2379 --listen-client-urls https://0.0.0.0:2379 --cert-file etcd-tls/node.pem --key-file etcd-tls/node.key`;
const KEYS = `openssl rand -hex 32 > gantry.key && chmod 600 gantry.key && gantry tls init --out tls --hosts ns1,ns2,host-a
export GANTRY_CLUSTER_KEY=gantry.key GANTRY_TLS_DIR=tls`;

const broker = (name: string, port: number, nameServer: string, host: string) =>
  `gantry broker --name ${name} --data ${name} --nameserver ${nameServer} --listen 0.0.0.0:${port} --advertise ${host}:${port}`;

/** What the text around a command says is already there. The first match counts. */
const SETUPS: [page: string, command: RegExp, script: string][] = [
  [
    "docs/etcd.md",
    /metadata move/,
    `${TLS_ETCD}\n# On host-a\n${KEYS}
    gantry serve --data /var/lib/gantry --listen 0.0.0.0:7440 --advertise host-a:7440
    # Stop host-a`,
  ],
  [
    "docs/etcd.md",
    /metadata rebuild/,
    `${TLS_ETCD}\n# On ns1\n${KEYS}
    gantry nameserver --etcd etcd1:2379 --etcd-ca etcd-ca.pem --etcd-prefix /lost --listen 0.0.0.0:7440 --advertise ns1:7440
    # On host-a
    ${["a", "b", "c"].map((name, index) => broker(name, 7450 + 10 * index, "ns1:7440", "host-a")).join("\n")}
    # Stop ns1`,
  ],
  ["docs/etcd.md", /--etcd/, TLS_ETCD],
  ["docs/cli.md", /metadata move/, `${PLAIN_ETCD}\n# On host-a\ngantry serve --data /var/lib/gantry\n# Stop host-a`],
  [
    "docs/cli.md",
    /metadata rebuild/,
    `# On ns
    gantry nameserver --data lost --listen 0.0.0.0:7440 --insecure
    # On host-a
    ${["a", "b"].map((name, index) => `${broker(name, 7450 + 10 * index, "ns:7440,127.0.0.1:7440", "host-a")} --insecure`).join("\n")}
    # Stop ns`,
  ],
];

const scripts = blocksOf("sh")
  .flatMap(({ page, code }) =>
    (EXAMPLE_LISTS.includes(page) ? code.split("\n") : [code]).map((one) => ({ page, code: one })),
  )
  .filter(({ code }) => SERVER_COMMAND.test(code.replace(/#.*/g, "")))
  .map(({ page, code }) => ({ page, code, command: SERVER_COMMAND.exec(code.replace(/#.*/g, ""))![0] }));

describeWith(["root", "ip", "etcd", "openssl"], "the docs' server commands", () => {
  it("are found on the pages about clusters", () => {
    expect(scripts.map(({ page }) => page)).toEqual(expect.arrayContaining(["docs/cluster.md", "docs/etcd.md"]));
  });

  it.concurrent.for(scripts)(
    "start: $command in $page",
    { timeout: 180_000 },
    async ({ page, code }, { expect, onTestFinished }) => {
      const machines = await Machines.start();
      onTestFinished(() => machines.close(), 60_000);
      await machines.run(SETUPS.find(([name, command]) => name === page && command.test(code))?.[2] ?? "");
      machines.newShell();
      await expect(machines.run(code)).resolves.toBeUndefined();
    },
  );

  it("fail this test if they are refused", async ({ onTestFinished }) => {
    const machines = await Machines.start();
    onTestFinished(() => machines.close());
    await expect(machines.run("gantry serve --listen host-a:7440")).rejects.toThrow(
      "would let anyone on the network in",
    );
    await expect(machines.run("export GANTRY_TOKEN=$(gantry token bootstrap)")).rejects.toThrow("ended with 2");
  });
});

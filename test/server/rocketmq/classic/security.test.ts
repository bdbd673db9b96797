import { rm } from "node:fs/promises";
import { afterAll, beforeAll, expect, it } from "vitest";
import { type Server, startServer } from "../../../../src/server/server.js";
import { makeTemporaryDirectory } from "../../../support/gantry-process.js";
import { describeWith } from "../../../support/outside-programs.js";
import { Clients, makeAuthority, writeClusterKey } from "../../security/harness.js";
import { INSTALL_TIMEOUT_MS } from "../driver.js";
import { EXPECTED } from "./expected.js";
import { accessKeyOf, needsOf, PATIENT, Program, TITLES } from "./programs.js";

const NO_PERMISSION = 16;
/** Between them they sign most kinds of request. */
const SCENARIOS = ["fields", "sendModes", "deadLetter", "orderly", "requestReply"];
const JAVA_SCENARIOS = [...SCENARIOS, "lookup", "wrongSecret"];
/** The Go client has no TLS. */
const RUNS = [
  { client: "java4", tls: true, scenarios: JAVA_SCENARIOS },
  { client: "java5", tls: true, scenarios: [...JAVA_SCENARIOS, "pop"] },
  { client: "go", tls: false, scenarios: SCENARIOS },
] as const;

describeWith(["openssl", ...RUNS.flatMap(({ client }) => needsOf(client))], "with an access key", () => {
  const programs = new Map<string, Program>();
  const servers: Server[] = [];
  let folder: string;

  beforeAll(async () => {
    folder = await makeTemporaryDirectory();
    const clusterKey = await writeClusterKey(folder);
    const authority = await makeAuthority(folder, "ca");
    const { tlsCert, tlsKey } = (await authority.issue("server")).files;
    for (const { client, tls, scenarios } of RUNS) {
      const server = await startServer({
        rocketmqRemoting: "127.0.0.1:0",
        clusterKey,
        ...(tls && { tlsCert, tlsKey }),
      });
      servers.push(server);
      const clients = new Clients(server.address, tls ? { tls: { ca: authority.pem } } : {});
      const env = { ...(await accessKeyOf(clients, "app", { right: "admin", topic: "*" })), ...(tls && { TLS: "1" }) };
      await clients.close();
      programs.set(client, await Program.start(client, [server.rocketmqRemoting!, ...scenarios], { env }));
    }
  }, INSTALL_TIMEOUT_MS);

  afterAll(async () => {
    await Promise.all([...programs.values()].map((program) => program.stop()));
    await Promise.all(servers.map((server) => server.close()));
    await rm(folder, { recursive: true, force: true });
  });

  for (const { client, tls, scenarios } of RUNS) {
    const expected: Record<string, unknown> = { ...EXPECTED[client], wrongSecret: NO_PERMISSION };
    it.each(scenarios)(`${TITLES[client]}${tls ? ", over TLS" : ""}: %s`, PATIENT, async (scenario) => {
      expect((await programs.get(client)!.outcome(scenario)).saw).toEqual(expected[scenario]);
    });
  }
});

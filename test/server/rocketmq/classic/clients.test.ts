import { afterAll, beforeAll, expect, it } from "vitest";
import { type Client, connect } from "../../../../src/client/index.js";
import { type Server, startServer } from "../../../../src/server/server.js";
import { describeWith } from "../../../support/outside-programs.js";
import { INSTALL_TIMEOUT_MS } from "../driver.js";
import { AFTERWARDS, EXPECTED } from "./expected.js";
import { type ClassicClient, needsOf, PATIENT, Program, TITLES } from "./programs.js";

const CLIENTS = Object.keys(TITLES) as ClassicClient[];

describeWith(CLIENTS.flatMap(needsOf), "RocketMQ's classic clients", () => {
  const programs = new Map<ClassicClient, Program>();
  let server: Server;
  let gantry: Client;

  // The programs mostly wait, so they run side by side.
  beforeAll(async () => {
    server = await startServer({ rocketmqRemoting: "127.0.0.1:0", shards: 2 });
    gantry = connect(server.address);
    for (const client of CLIENTS) programs.set(client, await Program.start(client, [server.rocketmqRemoting!]));
  }, INSTALL_TIMEOUT_MS);

  afterAll(async () => {
    await Promise.all([...programs.values()].map((program) => program.stop()));
    await gantry.close();
    await server.close();
  });

  for (const client of CLIENTS) {
    for (const [scenario, expected] of Object.entries(EXPECTED[client])) {
      it(`${TITLES[client]}: ${scenario}`, PATIENT, async () => {
        const outcome = await programs.get(client)!.outcome(scenario);
        expect(outcome.saw).toEqual(expected);
        await AFTERWARDS[scenario]?.(gantry, outcome);
      });
    }
  }
});

import { afterAll, beforeAll, expect, it } from "vitest";
import { type Server, startServer } from "../../../src/server/server.js";
import { type Client, connect } from "../../../src/client/index.js";
import { describeWith } from "../../support/outside-programs.js";
import { Driver, INSTALL_TIMEOUT_MS, LANGUAGES, NEEDS } from "./driver.js";
import { SCENARIOS, type Stage } from "./scenarios.js";

let server: Server;
let gantry: Client;

beforeAll(async () => {
  server = await startServer({ rocketmq: "127.0.0.1:0", shards: 2 });
  gantry = connect(server.address);
});

afterAll(async () => {
  await gantry.close();
  await server.close();
});

for (const language of LANGUAGES) {
  describeWith(NEEDS[language], `the official ${language} client`, () => {
    let driver: Driver;
    let runs: Promise<void>[];

    // The scenarios mostly wait, so they run side by side.
    beforeAll(async () => {
      driver = await Driver.start(language);
      runs = Object.values(SCENARIOS).map((scenario, index) => {
        const topic = `${language}-${index}`;
        const open: Stage["open"] = (kind, options) =>
          driver.open(kind, { endpoints: server.rocketmq!, topic, ...options });
        return scenario({ topic, gantry, open });
      });
      void Promise.allSettled(runs);
    }, INSTALL_TIMEOUT_MS);

    afterAll(() => driver?.stop());

    for (const [index, title] of Object.keys(SCENARIOS).entries()) {
      it(title, () => expect(runs[index]).resolves.toBeUndefined());
    }
  });
}

// Runs the program in docs/browsers.md in Chromium, on a page of another origin.
import { once } from "node:events";
import { rm } from "node:fs/promises";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { build } from "esbuild";
import type { Browser } from "playwright-core";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Server, startServer } from "../../../src/server/server.js";
import { launchBrowser } from "../../console/browser.js";
import { readPage } from "../../project/docs/pages.js";
import { makeTemporaryDirectory, PROJECT_ROOT } from "../../support/gantry-process.js";
import { describeWith } from "../../support/outside-programs.js";
import { Clients, collect, makeAuthority, writeClusterKey } from "../security/harness.js";

/** The program's exports, as a global of the page. */
declare const shop;

describeWith(["chromium", "openssl"], "a page of another origin", () => {
  const site = createServer((_, response) => response.setHeader("content-type", "text/html").end("<p>Shop"));
  let [folder, origin, browser] = [] as unknown as [string, string, Browser];

  beforeAll(async () => {
    await once(site.listen(0, "127.0.0.1"), "listening");
    origin = `http://localhost:${(site.address() as AddressInfo).port}`;
    [folder, browser] = await Promise.all([makeTemporaryDirectory(), launchBrowser()]);
  });

  afterAll(async () => {
    await browser.close();
    site.close();
    await rm(folder, { recursive: true });
  });

  async function openShop(transport: string) {
    const contents = readPage("docs/browsers.md").blocks("ts")[0].replaceAll("createConnectTransport", transport);
    const stdin = { contents, loader: "ts", resolveDir: join(PROJECT_ROOT, "docs") } as const;
    const { outputFiles } = await build({ stdin, bundle: true, write: false, globalName: "shop" });
    // The test's own authority signed the server's certificate.
    const page = await browser.newPage({ ignoreHTTPSErrors: true });
    onTestFinished(() => page.close());
    await page.goto(origin);
    await page.addScriptTag({ content: outputFiles[0]!.text });
    return page;
  }

  async function start(options: object, tls?: object): Promise<[Server, Clients]> {
    const server = await startServer({ http: "127.0.0.1:0", clusterKey: await writeClusterKey(folder), ...options });
    const clients = new Clients(server.address, tls);
    onTestFinished(() => clients.close().then(server.close));
    await clients.root.admin.createTopic({ name: "orders", queues: 1 });
    return [server, clients];
  }

  it.each(["createConnectTransport", "createGrpcWebTransport"])(
    "sends and consumes through %s with TLS and a token, once it is listed",
    async (transport) => {
      const authority = await makeAuthority(folder, "ca");
      const { files } = await authority.issue("node");
      const [{ url }, clients] = await start(
        { ...files, httpOrigins: [`${origin.toUpperCase()}/`] },
        { tls: { ca: authority.pem } },
      );
      await clients.root.admin.createGroup({ name: "kitchen", topic: "orders", maxAttempts: 1 });
      const rules = (["send", "consume"] as const).map((right) => ({ right, topic: "orders" }));
      const { token, id } = await clients.principal("shop", ...rules);
      const page = await openShop(transport);

      const consuming = page.evaluate(
        async ([url, token]) => {
          const gantry = shop.dial(url, token);
          const seen: string[] = [];
          const handle = async (text: string) => {
            seen.push(text);
            if (text === "burnt") throw new Error("No good");
            if (text === "soup") await shop.send(gantry, "crème");
          };
          for (const text of ["burnt", "soup"]) await shop.send(gantry, text);
          const end = await shop.consume(gantry, handle, new AbortController().signal).catch((error) => error);
          return { seen, code: end.code, details: end.details.map(({ type }) => type) };
        },
        [url, token],
      );
      const progress = async () => {
        const [{ ready, inFlight, dead }] = (
          await clients.root.admin.describeGroup({ name: "kitchen", topic: "orders" })
        ).status.queues;
        return [(await collect(clients.root.read({ topic: "orders" }))).length, ready + inFlight, dead];
      };
      await expect.poll(progress).toEqual([3, 0, 1]);
      await clients.root.access.revokeCredential(id);
      expect(await consuming).toEqual({ seen: ["burnt", "soup", "crème"], code: 16, details: ["gantry.v1.Error"] });
    },
  );

  it.each([
    ["by default", () => ({})],
    ["if another port of its host is listed", () => ({ httpOrigins: ["http://localhost:1"] })],
  ])("is refused %s, even with a valid token", async (_, options) => {
    const [{ url }, clients] = await start(options());
    const { token } = await clients.principal("shop", { right: "send", topic: "orders" });
    const page = await openShop("createConnectTransport");
    const sending = page.evaluate(([url, token]) => shop.send(shop.dial(url, token), "soup"), [url, token]);
    await expect(sending).rejects.toThrow(/Failed to fetch/);
    expect(await collect(clients.root.read({ topic: "orders" }))).toEqual([]);
  });
});

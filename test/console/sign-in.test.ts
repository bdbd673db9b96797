import { rm } from "node:fs/promises";
import type { Browser, BrowserContextOptions, Page } from "playwright-core";
import { afterAll, beforeAll, expect, it, onTestFinished } from "vitest";
import { type Server, startServer } from "../../src/server/server.js";
import { Clients, makeAuthority, outcome, writeClusterKey } from "../server/security/harness.js";
import { makeTemporaryDirectory } from "../support/gantry-process.js";
import { runNginx } from "../support/nginx.js";
import { describeWith } from "../support/outside-programs.js";
import { actionsOn } from "./actions.js";
import { launchBrowser } from "./browser.js";

describeWith(["chromium", "nginx", "openssl"], "the console of a server with TLS and authentication", () => {
  let [browser, page, server, clients, folder] = [] as unknown as [Browser, Page, Server, Clients, string];
  let authority: Awaited<ReturnType<typeof makeAuthority>>;
  const { button, shows, textOf } = actionsOn(() => page);
  const inDialog = (name: string) => button(name, page.getByRole("dialog"));

  beforeAll(async () => {
    folder = await makeTemporaryDirectory();
    authority = await makeAuthority(folder, "ca");
    const { files } = await authority.issue("node");
    const options = { http: "127.0.0.1:0", clusterKey: await writeClusterKey(folder), ...files };
    [browser, server] = await Promise.all([launchBrowser(), startServer(options)]);
    clients = new Clients(server.address, { tls: { ca: authority.pem } });
    await clients.root.admin.createGroup({ topic: "orders", name: "billing" });
    await clients.root.admin.createGroup({ topic: "orders", name: "shipping" });
    await clients.root.producer().send("orders", { body: "confidential" });
  });

  afterAll(async () => {
    await browser.close();
    await clients.close();
    await server.close();
    await rm(folder, { recursive: true });
  });

  async function open(url: string, token?: string, options: BrowserContextOptions = {}) {
    // The browser does not know the test's authority.
    page = await browser.newPage({ ignoreHTTPSErrors: true, ...options });
    onTestFinished(() => page.close());
    await page.goto(url);
    if (!token) return;
    await page.getByLabel("Token").fill(token);
    await page.keyboard.press("Enter");
  }

  it("signs an admin in over TLS, who makes a principal with a rule, a quota and a token that expires", async () => {
    expect(server.url).toMatch(/^https:/);
    await open(`${server.url}/#/access`, (await clients.principal("ops", { right: "admin", cluster: true })).token);
    await shows("Signed in as ops", ".sidebar");
    await button("Create principal").click();
    await page.getByLabel("Name", { exact: true }).fill("checkout");
    await inDialog("Create").click();
    await button("Add rule").click();
    await page.getByLabel("Right").selectOption("send");
    await page.getByLabel("Topic", { exact: true }).fill("ord*");
    await inDialog("Add rule").click();
    await shows('send on topic "ord*"');
    await button("Edit").click();
    await page.getByLabel("Bytes a second").fill("2MiB");
    await inDialog("Save").click();
    await button("Create credential").click();
    await page.getByLabel("Expires in").fill("90d");
    await inDialog("Create").click();
    const producer = clients.connect({ token: await page.locator(".secret").innerText() }).producer();
    await inDialog("Close").click();
    const { quota, credentials } = await clients.root.access.describePrincipal("checkout");
    expect(quota).toMatchObject({ bytesPerSecond: 2 * 1024 * 1024 });
    expect((credentials[0]!.expiresAt!.getTime() - Date.now()) / 86_400_000).toBeCloseTo(90, 1);
    expect(await outcome(producer.send("orders", { body: "x" }))).toBe("OK");
    for (const verb of ["Remove", "Revoke"]) {
      await button(verb).click();
      await inDialog(verb).click();
    }
    await shows("No credentials");
    expect(await clients.root.access.describePrincipal("checkout")).toMatchObject({ rules: [], credentials: [] });
  });

  it("signs in by certificate, and offers only what that principal may do", async () => {
    const rules = [{ right: "admin", topic: "orders", group: "billing" }] as const;
    await clients.root.access.createPrincipal({ name: "ana", rules: [...rules, { right: "inspect", topic: "*" }] });
    await clients.root.access.addCertificate({ principal: "ana", certificateName: "ana-laptop" });
    const { tlsCert, tlsKey } = (await authority.issue("ana-laptop")).files;
    const clientCertificates = [{ origin: server.url!, certPath: tlsCert, keyPath: tlsKey }];
    await open(server.url!, undefined, { clientCertificates });
    await shows("Signed in as ana", ".sidebar");
    for (const [path, loaded, offered] of [
      ["groups/orders/billing?tab=settings", "Max attempts", "Pause Seek Edit Delete group"],
      ["groups/orders/shipping?tab=settings", "Max attempts", ""],
      ["topics/orders?tab=settings", "Retention", ""],
      ["topics", "Retention", ""],
      ["brokers", "Shards led", ""],
      ["access", 'inspect on topic "*"', ""],
    ] as const) {
      await page.goto(`${server.url}/#/${path}`);
      await shows(loaded);
      await expect.poll(() => textOf("main button"), { message: path }).toBe(offered);
    }
  });

  it("does not call empty what the caller's rules hide", async () => {
    const rules = [
      { right: "send", topic: "orders" },
      { right: "inspect", topic: "orders", group: "shipping" },
    ] as const;
    await open(server.url!, (await clients.principal("narrow", ...rules)).token);
    await shows("Overview");
    for (const [path, text] of [
      ["timers", "No timers that you may see"],
      ["timers?topic=orders", "the right to consume this topic"],
      ["transactions", "No transactions that you may see"],
      ["groups/orders/shipping?tab=dead-letters", "the right to consume in this group"],
    ] as const) {
      await page.goto(`${server.url}/#/${path}`);
      await shows(text);
    }
    await open(`${server.url}/#/groups`, (await clients.principal("sender", rules[0])).token);
    await shows("No groups that you may see");
  });

  it("works under a path of nginx, with a live tail and a large send", async () => {
    const { tlsCert, tlsKey } = (await authority.issue("proxy")).files;
    const proxy = await runNginx(
      "ssl",
      `ssl_certificate ${tlsCert}; ssl_certificate_key ${tlsKey};
      location /gantry/ {
        proxy_pass ${server.url}/;
        proxy_set_header Host $http_host;
        proxy_http_version 1.1;
        proxy_buffering off;
        proxy_request_buffering off;
        client_max_body_size 5m;
      }`,
    );
    const { token } = await clients.principal("dev", { right: "admin", topic: "orders" });
    await open(`https://${proxy.address}/gantry/#/topics/orders?live=1`, token);
    await shows("confidential");
    await clients.root.producer().send("orders", { body: "through the proxy" });
    await shows("through the proxy");
    await button("Send a message").click();
    await page.evaluate(
      `document.querySelector("dialog textarea").hidden = true; document.querySelector("dialog textarea").value = "x".repeat(2 ** 21)`,
    );
    await inDialog("Send").click();
    await shows("The first 64 KiB of 2 MiB", "aside .toolbar");
  });
});

// These import the built package, as users do.
import { describe, expect, it, onTestFinished } from "vitest";
import { PROJECT_ROOT, RunningProcess, ServeProcess } from "../support/gantry-process.js";
import { all, clientOf, range, setUp } from "./harness.js";

function node(args: string[], env: Record<string, string> = {}) {
  const child = new RunningProcess(process.execPath, args, { cwd: PROJECT_ROOT, env, input: "", group: true });
  onTestFinished(() => child.signal("SIGKILL"));
  return child.exited;
}

describe("the examples", () => {
  it("send and consume", async () => {
    const { address } = await setUp();
    expect(await node(["examples/send-and-consume.js"], { GANTRY_SERVER: address })).toMatchObject({
      code: 0,
      stdout: "order-17: placed\norder-17: paid\norder-17: shipped\n",
      stderr: "",
    });
  });

  it("end consistent after a crash between the two commits", { timeout: 180_000 }, async () => {
    const { code, stdout, stderr } = await node(["examples/transaction/run.js"]);
    expect({ code, stderr }).toEqual({ code: 0, stderr: "" });
    expect(stdout).toContain("died (SIGKILL).\nAnnounced: order-1. Undecided: 2.");
    expect(stdout).toContain("fenced off: duplicate key");
    expect(stdout).toContain("Stored: order-1,order-3. Announced: order-1,order-3.");
  });

  it("take orders from a quote to an invoice, or to their timeout", async () => {
    expect(await node(["examples/orders/run.js"])).toMatchObject({
      code: 0,
      stderr: "",
      stdout: [
        "Placed order-1 for 1200 cents.",
        "Placed order-2 for 4500 cents.",
        "Placed order-3 for 4500 cents.",
        "Notice: order-1 is paid.",
        "Notice: order-2 is paid.",
        "Notice: order-3 was not paid in time.",
        "Invoices: order-1, order-2. Pending timeouts: 0.\n",
      ].join("\n"),
    });
  });
});

describe("a process", () => {
  it("holds no timer after close, and exits by itself, whatever was going on", async () => {
    const { address } = await setUp();
    const script = `
      import { connect } from "gantrymq";
      const client = connect("${address}", { timeoutMs: 3_600_000 });
      const producer = client.producer({ transactionGroup: "g", checkTransaction: () => "unknown" });
      await producer.prepare("t", {});
      await producer.send("t", {});
      await client.read({ topic: "t", follow: true }).next();
      await client.messages({ topic: "t", group: "idle" }).ready;
      client.consume({ topic: "t", group: "refused", filter: "(", onError() {} }, () => {});
      await new Promise((started) => client.consume({ topic: "t", group: "hung" }, () => new Promise(() => started())));
      const last = producer.send("t", {});
      client.consume({ topic: "t", group: "late" }, () => {});
      await client.close({ timeoutMs: 500 });
      await last;
      await new Promise((resolve) => setImmediate(resolve));
      console.log(process.getActiveResourcesInfo().filter((kind) => kind === "Timeout").length);
    `;
    expect(await node(["--input-type=module", "-e", script])).toMatchObject({ code: 0, stdout: "0\n", stderr: "" });
  });

  it.each([
    ["nothing looks at it", "", 1, 1],
    ["only onError hears of it", "", 1, 0],
    ["the program awaits it", "await consumer.closed.catch(() => undefined);", 0, 1],
  ])("whose consumer ends for good says so: %s", async (name, rest, code, warnings) => {
    const { address } = await setUp();
    const script = `
      import { connect } from "gantrymq";
      const client = connect("${address}");
      const producer = client.producer();
      await producer.send("t", {});
      await producer.close();
      const consumer = client.consume({ topic: "t", group: "g", ${name.includes("onError") ? "onError() {}" : ""} }, () => {
        // The warning of this throw must not hold back the one that matters.
        setTimeout(() => client.admin.deleteGroup({ topic: "t", name: "g" }));
        throw new Error("a passing failure");
      });
      await consumer.ready;
      ${rest}
    `;
    const ended = await node(["--input-type=module", "-e", script]);
    expect(ended.code).toBe(code);
    expect(ended.stderr.match(/has stopped for good: .*"g"/g) ?? []).toHaveLength(warnings);
  });

  it("sends through a kill -9 of the server with no error, duplicate or reordering", async () => {
    const server = await ServeProcess.start();
    onTestFinished(() => server.dispose());
    const client = clientOf(server.address);
    const producer = client.producer();
    const sends = range(40_000).map((index) => producer.send("t", { body: `${index}`.padEnd(300), orderKey: "k" }));
    for (const index of [2000, 20_000]) {
      await sends[index];
      await server.restart();
    }
    expect((await Promise.all(sends)).map(({ offset }) => offset)).toEqual(range(40_000));
    expect((await all(client.read({ topic: "t" }))).map((message) => Number(message.text()))).toEqual(range(40_000));
  });
});

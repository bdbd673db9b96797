import dns from "node:dns";
import { Server } from "@grpc/grpc-js";
import { describe, expect, it, onTestFinished, vi } from "vitest";
import { startServer } from "../../../src/server/server.js";
import { clientOf, failure, setUp } from "../../client/harness.js";
import { freePort, PROJECT_ROOT, RunningProcess, ServeProcess } from "../../support/gantry-process.js";
import { silentServer } from "./silent-server.js";

it("gives up an attempt that is never answered, closes its socket, and looks the name up again", async () => {
  const port = await freePort();
  const old = await silentServer(port, "127.0.0.2");
  await setUp({ listen: `127.0.0.1:${port}` });
  const lookup = vi.spyOn(dns.promises, "lookup");
  onTestFinished(() => lookup.mockRestore());
  lookup.mockImplementation(async () => [{ address: `127.0.0.${old.sockets.length > 0 ? 1 : 2}`, family: 4 }] as never);

  await clientOf(`broker.test:${port}`).producer().send("t", {});
  await expect.poll(() => old.sockets[0]?.readableEnded).toBe(true);
});

describe("a program exits after close", () => {
  it.each([{ tls: false }, { tls: true }])("while its server stays silent, with %o", async (options) => {
    const { address, sockets } = await silentServer();
    const script = `
      import { once } from "node:events";
      import { connect } from "gantrymq";
      const client = connect("${address}", ${JSON.stringify(options)});
      const listing = client.producer().send("t", {}).catch((error) => error.code);
      await once(process.stdin.resume(), "end");
      await client.close({ timeoutMs: 0 });
      console.log(await listing);
    `;
    const program = new RunningProcess(process.execPath, ["--input-type=module", "-e", script], { cwd: PROJECT_ROOT });
    await expect.poll(() => sockets.length).toBeGreaterThan(0);
    program.child.stdin.end();
    expect(await program.exited).toMatchObject({ code: 0, stdout: "CLOSED\n" });
  });

  it("while a write to a frozen server cannot finish", async () => {
    const server = await ServeProcess.start();
    onTestFinished(() => server.dispose());
    const script = `
      import { connect } from "gantrymq";
      const client = connect("${server.address}");
      const producer = client.producer();
      await producer.send("t", {});
      process.kill(${server.process.child.pid}, "SIGSTOP");
      for (let count = 0; count < 4; count++) producer.send("t", { body: Buffer.alloc(4_000_000) }).catch(() => {});
      await client.close({ timeoutMs: 200 });
    `;
    const program = new RunningProcess(process.execPath, ["--input-type=module", "-e", script], { cwd: PROJECT_ROOT });
    expect(await program.exited).toMatchObject({ code: 0, stderr: "" });
  });
});

it("refuses to start on a grpc-js that lacks a private member", async () => {
  const prototype = Server.prototype as unknown as Record<string, unknown>;
  const { createHttp2Server } = prototype;
  onTestFinished(() => void (prototype.createHttp2Server = createHttp2Server));
  delete prototype.createHttp2Server;
  expect((await failure(startServer())).message).toMatch(/grpc-js.*createHttp2Server.*Install the version/);
});

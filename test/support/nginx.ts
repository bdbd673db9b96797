import { rm, writeFile } from "node:fs/promises";
import { connect } from "node:net";
import { join } from "node:path";
import { expect, onTestFinished } from "vitest";
import { freePort, makeTemporaryDirectory, RunningProcess } from "./gantry-process.js";
import { findProgram } from "./outside-programs.js";

function accepts(address: string): Promise<boolean> {
  const [host, port] = address.split(":");
  return new Promise((resolve) => {
    const socket = connect({ host, port: Number(port) });
    socket.once("error", () => resolve(false)).once("connect", () => resolve(Boolean(socket.destroy())));
  });
}

/** A real nginx before the gRPC port `target`, until the test ends. All but `directives` is at its default. */
export function startNginx(target: string, directives = "") {
  return runNginx("http2", `${directives} location / { grpc_pass grpc://${target}; }`);
}

/** A real nginx with one server block, until the test ends. */
export async function runNginx(listenOptions: string, directives: string) {
  const folder = await makeTemporaryDirectory();
  const address = `127.0.0.1:${await freePort()}`;
  const temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((kind) => `${kind}_temp_path ${kind};`);
  await writeFile(
    join(folder, "nginx.conf"),
    `daemon off; pid nginx.pid; error_log stderr; events {}
    http {
      access_log off; ${temporary.join(" ")}
      server { listen ${address} ${listenOptions}; ${directives} }
    }`,
  );
  const args = ["-e", "stderr", "-p", folder, "-c", "nginx.conf"];
  const nginx = new RunningProcess(findProgram("nginx"), args, { group: true });
  onTestFinished(async () => {
    await nginx.end("SIGKILL");
    await rm(folder, { recursive: true });
  });
  await expect.poll(async () => (await accepts(address)) || nginx.stderr).toBe(true);
  return { address, log: () => nginx.stderr, reload: () => nginx.child.kill("SIGHUP") };
}

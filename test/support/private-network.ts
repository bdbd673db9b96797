// A network namespace with no way out, in which programs have names and addresses beyond loopback. It needs root.
import { rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { makeTemporaryDirectory, RunningProcess, type RunOptions } from "./gantry-process.js";
import { findProgram } from "./outside-programs.js";

const GET = `
const response = await fetch(process.argv[1], { headers: { authorization: "Bearer " + process.argv[2] } });
process.stdout.write(await response.text());
process.exitCode = response.ok ? 0 : 1;
`;

const addressAt = (index: number) => `192.0.2.${index + 1}`;

export class PrivateNetwork {
  private readonly processes: RunningProcess[] = [];

  private constructor(
    private readonly hosts: string[][],
    private readonly holder: RunningProcess,
    private readonly folder: string,
  ) {}

  /** `hosts` has the names of each machine. */
  static async start(hosts: string[][]) {
    const folder = await makeTemporaryDirectory();
    const lines = hosts.map((names, index) => `${addressAt(index)} ${names.join(" ")}\n`);
    await writeFile(join(folder, "hosts"), `127.0.0.1 localhost\n${lines.join("")}`);
    const ip = findProgram("ip");
    const steps = [
      `${ip} link set lo up`,
      ...hosts.map((_, index) => `${ip} address add ${addressAt(index)}/32 dev lo`),
      `mount --bind "${folder}/hosts" /etc/hosts`,
      "echo ready",
      "exec cat",
    ];
    const holder = new RunningProcess("unshare", ["--net", "--mount", "sh", "-ec", steps.join("; ")]);
    await holder.waitFor("stdout", /ready/);
    return new PrivateNetwork(hosts, holder, folder);
  }

  addressOf(host: string) {
    return addressAt(this.hosts.findIndex((names) => names.includes(host)));
  }

  spawn(program: string, args: readonly string[], options: RunOptions = {}) {
    const enter = ["--target", String(this.holder.child.pid), "--net", "--mount", `--wd=${options.cwd ?? this.folder}`];
    this.processes.push(new RunningProcess("nsenter", [...enter, program, ...args], options));
    return this.processes.at(-1)!;
  }

  /** The page's text, or undefined if it cannot be had. `ca` is the file of the authority to trust. */
  async get(url: string, { ca = "", token = "" } = {}) {
    const args = ["--input-type=module", "--eval", GET, url, token];
    const { code, stdout } = await this.spawn(process.execPath, args, { env: { NODE_EXTRA_CA_CERTS: ca } }).exited;
    return code === 0 ? stdout : undefined;
  }

  async close() {
    await Promise.all([...this.processes, this.holder].map((one) => one.end("SIGKILL")));
    await rm(this.folder, { recursive: true });
  }
}

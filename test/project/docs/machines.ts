// The machines that the docs name, as network namespaces on a bridge with no way out. It needs root.
import { chmod, mkdir, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { GANTRY_COMMAND, makeTemporaryDirectory, RunningProcess } from "../../support/gantry-process.js";

/** The names of each machine. Commands run on the first until a comment names another. */
const MACHINES = [
  ["host-a", "gantry.example.com"],
  ["ns", "ns1"],
  ["ns2"],
  ["etcd1", "etcd2", "etcd3", "e1", "e2", "e3"],
];

const addressAt = (index: number) => `192.0.2.${index + 1}`;

/** What a program that keeps running prints once it serves. */
const SERVERS = [
  { command: /^gantry (serve|nameserver|broker)\b/, stream: "stdout", ready: / is listening on / },
  { command: /^gantry cluster local\b/, stream: "stdout", ready: /The cluster is ready|"nameServer"/ },
  { command: /^etcd /, stream: "stderr", ready: /serving (insecure )?client (requests|traffic)/ },
] as const;

/** Each machine has its own ports and its own /var/lib. They share a working directory, in place of copying files. */
export class Machines {
  private readonly started: { machine: number; process: RunningProcess }[] = [];
  private readonly exports: string[] = [];

  private constructor(
    private readonly holder: RunningProcess,
    private readonly folder: string,
  ) {}

  static async start() {
    const folder = await makeTemporaryDirectory();
    const hosts = MACHINES.map((names, index) => `${addressAt(index)} ${names.join(" ")}\n`);
    await writeFile(join(folder, "hosts"), `127.0.0.1 localhost\n${hosts.join("")}`);
    await writeFile(join(folder, "gantry"), `#!/bin/sh\nexec "${process.execPath}" "${GANTRY_COMMAND}" "$@"\n`);
    await chmod(join(folder, "gantry"), 0o755);
    for (const index of MACHINES.keys()) await mkdir(join(folder, `disk-${index}`));
    const steps = [
      'PATH="$PATH:/usr/sbin:/sbin"; mount -t tmpfs tmpfs /run',
      `mount --bind "${folder}/hosts" /etc/hosts`,
      "ip link add hub type bridge; ip link set hub up",
      ...MACHINES.flatMap((_, index) => [
        `ip netns add m${index}; ip link add to-m${index} type veth peer name eth0 netns m${index}`,
        `ip link set to-m${index} master hub up; ip -n m${index} address add ${addressAt(index)}/24 dev eth0`,
        `ip -n m${index} link set eth0 up; ip -n m${index} link set lo up`,
      ]),
      "echo ready; exec cat",
    ];
    const holder = new RunningProcess("unshare", ["--net", "--mount", "sh", "-ec", steps.join("; ")]);
    await holder.waitFor("stdout", /ready/);
    return new Machines(holder, folder);
  }

  /**
   * Runs a script line by line, as a reader would. "# On NAME" moves to that machine, and "# Stop NAME" stops its
   * servers. A server is left running once it serves. Rejects if a server ends before that, or another command fails.
   */
  async run(script: string) {
    let machine = 0;
    for (const line of script
      .replaceAll("\\\n", " ")
      .split("\n")
      .map((one) => one.trim())) {
      const [, verb, host] = /^# (On|Stop) ([\w-]+)/.exec(line) ?? [];
      if (verb === "On") machine = this.machineOf(host!);
      else if (verb === "Stop") await this.stop(this.machineOf(host!));
      else if (line !== "" && !line.startsWith("#")) await this.runLine(machine, line);
    }
  }

  /** Forgets the variables that earlier scripts exported. */
  newShell() {
    this.exports.length = 0;
  }

  async close() {
    await Promise.all(this.started.map(({ process }) => process.end("SIGTERM")));
    await this.holder.end("SIGKILL");
    await rm(this.folder, { recursive: true });
  }

  private machineOf(host: string) {
    const machine = MACHINES.findIndex((names) => names.includes(host));
    if (machine < 0) throw new Error(`There is no machine ${host}.`);
    return machine;
  }

  private async stop(machine: number) {
    for (const one of this.started) if (one.machine === machine) await one.process.end("SIGTERM");
  }

  private async runLine(machine: number, line: string) {
    const server = SERVERS.find(({ command }) => command.test(line));
    if (server) return void (await this.spawn(machine, `exec ${line}`).waitFor(server.stream, server.ready));
    // `export A=$(command)` succeeds even if the command fails, and a plain assignment does not.
    const script = line.startsWith("export ") ? `set -a; ${line.slice("export ".length)}; export -p` : line;
    const { code, stdout, stderr } = await this.spawn(machine, script).exited;
    if (code !== 0) throw new Error(`${line}\nended with ${code}: ${stderr}`);
    if (script !== line) this.exports.push(...stdout.match(/^export GANTRY_.*/gm)!);
  }

  private spawn(machine: number, script: string) {
    const steps = [`mount --bind disk-${machine} /var/lib`, `PATH="${this.folder}:$PATH"`, ...this.exports, script];
    const enter = ["--target", String(this.holder.child.pid), "--mount", `--wd=${this.folder}`];
    const network = ["nsenter", `--net=/run/netns/m${machine}`, "unshare", "--mount"];
    const shell = ["sh", "-ec", `cd "${this.folder}"\n${steps.join("\n")}`];
    const process = new RunningProcess("nsenter", [...enter, ...network, ...shell], { input: "" });
    this.started.push({ machine, process });
    return process;
  }
}

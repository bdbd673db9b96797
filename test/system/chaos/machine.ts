// A machine of the chaos run: a network namespace, a disk and a clock of its own, and the processes that use them.
import { execFileSync } from "node:child_process";
import { createWriteStream, mkdirSync, renameSync, statfsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Node } from "../../cluster/process-cluster.js";
import { GANTRY_COMMAND, RunningProcess, workerPids } from "../../support/gantry-process.js";

export const CLIENT_HOST = "10.77.0.254";
const NAMES = ["a", "b", "c"];
const HOSTS = NAMES.map((_, index) => `10.77.0.${index + 1}`);
export const NAME_SERVERS = HOSTS.slice(0, 2).map((host) => `${host}:7450`);
const DISK_SIZE = "2g";
export const CORES = Number(process.env.CHAOS_CORES ?? 1);

const run = (line: string, input?: string) => execFileSync("sh", ["-ec", line], { input, encoding: "utf8" });

/** The run has namespaces of its own (see package.json), so nothing here outlives it or touches the real network. */
export function makeMachines(root: string, logs: string): Machine[] {
  if (JSON.parse(run("ip -json address")).some(({ addr_info }) => addr_info.length > 0))
    throw new Error("This is not an empty network namespace. Use: npm run chaos");
  // faketime names its semaphores by process id, and a killed process leaves them for the next run to trip over.
  run("mount -t tmpfs tmpfs /dev/shm");
  run("mount -t tmpfs tmpfs /run; ip link set lo up");
  run(`ip link add hub type bridge; ip address add ${CLIENT_HOST}/24 dev hub; ip link set hub up`);
  return NAMES.map((name, index) => new Machine(name, HOSTS[index]!, join(root, name), logs));
}

/** A process that can be killed, frozen and started again. */
export class Service extends Node {
  constructor(
    name: string,
    address: string,
    data: string,
    private readonly launch: () => RunningProcess,
  ) {
    super(name, address, data, []);
  }

  /** It does not wait: what the process needs to come up may be down too. */
  override async start(): Promise<void> {
    this.lives.push(this.launch());
  }

  override freeze(): void {
    super.freeze();
    this.signalWorkers("SIGSTOP");
  }

  override thaw(): void {
    this.signalWorkers("SIGCONT");
    super.thaw();
  }

  /** The first `count` of those that run. */
  signalWorkers(signal: NodeJS.Signals, count = Infinity): void {
    for (const pid of workerPids(this.process.stderr).slice(0, count)) {
      try {
        process.kill(pid, signal);
      } catch (error) {
        if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error;
      }
    }
  }
}

export class Machine {
  readonly broker: Service;
  readonly nameServer: Service | undefined;
  readonly etcd: Service;
  /** Processes that ended by themselves, with their last words. */
  readonly crashes: string[] = [];
  private readonly disk: string;
  private readonly clockFile: string;

  constructor(
    readonly name: string,
    readonly host: string,
    folder: string,
    private readonly logs: string,
  ) {
    this.disk = join(folder, "disk");
    this.clockFile = join(folder, "clock");
    mkdirSync(this.disk, { recursive: true });
    run(`mount -t tmpfs -o size=${DISK_SIZE} tmpfs ${this.disk}`);
    run(`ip netns add ${name}; ip link add to-${name} type veth peer name eth0 netns ${name}`);
    run(`ip link set to-${name} master hub up; ip -n ${name} address add ${host}/24 dev eth0`);
    run(`ip -n ${name} link set eth0 up; ip -n ${name} link set lo up`);
    this.setClock(0);

    const gantry = `${process.execPath} ${GANTRY_COMMAND}`;
    const common = "--insecure --log-format text";
    const data = join(this.disk, "data");
    this.broker = this.service(name, `${host}:7440`, data, [
      `${gantry} broker --name ${name} --data ${data} --listen ${host}:7440 --nameserver ${NAME_SERVERS}`,
      `--segment-size 1MiB --cores ${CORES} ${common}`,
    ]);
    this.nameServer = NAME_SERVERS.includes(`${host}:7450`)
      ? this.service(`nameserver-${name}`, `${host}:7450`, "", [
          `${gantry} nameserver --etcd ${HOSTS.map((each) => `${each}:2379`)} --listen ${host}:7450 ${common}`,
        ])
      : undefined;
    this.etcd = this.service(`etcd-${name}`, `${host}:2379`, "", [
      `etcd --name ${name} --data-dir ${join(folder, "etcd")} --pre-vote`,
      `--listen-client-urls http://${host}:2379 --advertise-client-urls http://${host}:2379`,
      `--listen-peer-urls http://${host}:2380 --initial-advertise-peer-urls http://${host}:2380`,
      `--initial-cluster ${NAMES.map((each, index) => `${each}=http://${HOSTS[index]}:2380`)}`,
    ]);
  }

  get services(): Service[] {
    return [this.etcd, this.broker, ...(this.nameServer ? [this.nameServer] : [])];
  }

  /** Drops the packets that come from `hosts`. Returns what ends that. */
  deafenTo(hosts: string[], table: string): () => void {
    const nft = (rules: string) => void run(`ip netns exec ${this.name} nft -f -`, `${rules}\n`);
    nft(`table ip ${table} { chain input { type filter hook input priority 0; ip saddr { ${hosts} } drop; }; }`);
    return () => nft(`delete table ip ${table}`);
  }

  /** Shrinks the broker's disk to what is on it, and a little more in case a write is under way. */
  fillDisk(): void {
    const { blocks, bfree, bsize } = statfsSync(this.disk);
    run(`mount -o remount,size=${(blocks - bfree) * bsize + 8 * 2 ** 20} ${this.disk}`);
    run(`cat /dev/zero > ${this.disk}/hog 2> /dev/null || true`);
  }

  freeDisk(): void {
    run(`rm -f ${this.disk}/hog; mount -o remount,size=${DISK_SIZE} ${this.disk}`);
  }

  /** Steps the wall clock of its broker and name server, within a second. */
  setClock(aheadSeconds: number): void {
    writeFileSync(`${this.clockFile}.new`, `${aheadSeconds < 0 ? "" : "+"}${aheadSeconds}\n`);
    renameSync(`${this.clockFile}.new`, this.clockFile);
  }

  private service(name: string, address: string, data: string, line: string[]): Service {
    const env = {
      LD_PRELOAD: run("faketime -m -f +0 printenv LD_PRELOAD").trim(),
      FAKETIME_TIMESTAMP_FILE: this.clockFile,
      FAKETIME_CACHE_DURATION: "1",
      FAKETIME_DONT_FAKE_MONOTONIC: "1",
      NO_FAKE_STAT: "1",
    };
    const log = createWriteStream(join(this.logs, `${name}.log`));
    const settings = name.startsWith("etcd") ? [] : Object.entries(env).map((pair) => pair.join("="));
    return new Service(name, address, data, () => {
      const words = ["netns", "exec", this.name, "env", ...settings, ...line.join(" ").split(" ")];
      const running = new RunningProcess("ip", words);
      running.child.stderr.pipe(log, { end: false });
      void running.exited.then(({ code, signal, stderr }) => {
        // The run kills workers with SIGKILL, and their supervisor outlives any other end too.
        for (const [line] of stderr.matchAll(/A worker has ended.* how=(?!SIGKILL).*/g))
          this.crashes.push(`${name}: ${line}`);
        if (!running.child.killed || (code !== 0 && signal !== "SIGKILL"))
          this.crashes.push(`${name} ended with ${code ?? signal}: ${stderr.slice(-2000)}`);
      });
      return running;
    });
  }
}

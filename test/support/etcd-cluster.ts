// A real etcd on loopback. Tests that use it go in `describeWith(["etcd"], …)`.
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { type EtcdAccess, EtcdClient } from "../../src/cluster/nameserver/etcd/etcd-client.js";
import { freePort, makeTemporaryDirectory, RunningProcess } from "./gantry-process.js";

export interface EtcdOptions {
  /** Default 3. */
  members?: number;
  /** More flags for each member. With --cert-file among them, clients need TLS. */
  flags?: readonly string[];
}

/** Keeps its addresses and its directory across restarts. */
export class EtcdMember {
  process: RunningProcess | undefined;

  constructor(
    readonly address: string,
    private readonly flags: readonly string[],
  ) {}

  /** Resolves once it serves, which takes a quorum. */
  async start(): Promise<void> {
    this.process = new RunningProcess("etcd", this.flags);
    await this.process.waitFor("stderr", /serving (insecure )?client (requests|traffic)/);
  }

  async kill(): Promise<void> {
    await this.process?.end("SIGKILL");
  }

  freeze(): void {
    this.process!.signal("SIGSTOP");
  }

  thaw(): void {
    this.process!.signal("SIGCONT");
  }
}

export class EtcdCluster {
  private constructor(
    readonly root: string,
    readonly members: readonly EtcdMember[],
  ) {}

  /** The caller disposes of it. */
  static async start({ members: count = 3, flags = [] }: EtcdOptions = {}): Promise<EtcdCluster> {
    const root = await makeTemporaryDirectory();
    const ports = new Set<number>();
    while (ports.size < 2 * count) ports.add(await freePort());
    const addresses = [...ports].map((port) => `127.0.0.1:${port}`);
    const peers = addresses.splice(count).map((address) => `http://${address}`);
    const scheme = flags.some((flag) => flag.startsWith("--cert-file")) ? "https" : "http";
    const members = addresses.map(
      (address, index) =>
        new EtcdMember(address, [
          `--name=m${index}`,
          `--data-dir=${join(root, `m${index}`)}`,
          `--listen-client-urls=${scheme}://${address}`,
          `--advertise-client-urls=${scheme}://${address}`,
          `--listen-peer-urls=${peers[index]}`,
          `--initial-advertise-peer-urls=${peers[index]}`,
          `--initial-cluster=${peers.map((peer, each) => `m${each}=${peer}`).join()}`,
          `--initial-cluster-token=${root}`,
          "--pre-vote",
          ...flags,
        ]),
    );
    const cluster = new EtcdCluster(root, members);
    await Promise.all(members.map((member) => member.start())).catch(async (error) => {
      await cluster.dispose();
      throw error;
    });
    return cluster;
  }

  get endpoints(): string[] {
    return this.members.map(({ address }) => address);
  }

  /** The value for --etcd. */
  get flag(): string {
    return this.endpoints.join();
  }

  /** The caller closes it. */
  connect(access: Partial<EtcdAccess> = {}): EtcdClient {
    return new EtcdClient({ endpoints: this.endpoints, ...access });
  }

  /** Runs etcdctl, and returns what it printed. */
  async control(...words: string[]): Promise<string> {
    const args = [`--endpoints=${this.flag}`, "--dial-timeout=60s", "--command-timeout=60s", ...words];
    const { code, stdout, stderr } = await new RunningProcess("etcdctl", args, { input: "" }).exited;
    if (code !== 0) throw new Error(`etcdctl ${words.join(" ")}: ${stderr}`);
    return stdout;
  }

  async dispose(): Promise<void> {
    await Promise.all(this.members.map((member) => member.kill()));
    await rm(this.root, { recursive: true, force: true });
  }
}

import { create } from "@bufbuild/protobuf";
import { Fitness } from "../../../gen/gantry/peer/v1/registry_pb.js";
import type { TopicDefinition } from "../../../gen/gantry/store/v1/definitions_pb.js";
import type { ShardRecord } from "../../../gen/gantry/store/v1/metadata_pb.js";
import { GroupSchema } from "../../../gen/gantry/v1/group_pb.js";
import { TopicSchema } from "../../../gen/gantry/v1/topic_pb.js";
import type { NameServer } from "../../../src/cluster/nameserver/name-server.js";
import { newGroup } from "../../../src/server/api/admin/group-settings.js";
import { newTopic } from "../../../src/server/api/admin/topic-settings.js";
import { crc32 } from "../../../src/common/util/crc32.js";
import { GantryError } from "../../../src/common/model/errors.js";
import type { GroupRef } from "../../../src/common/model/shard-api.js";
import type { GroupInit, TopicInit } from "../../support/shard-harness.js";
import { Machine, type MachineOptions } from "./machine.js";
import { SimulatedNetwork } from "./network.js";
import type { World } from "./world.js";

export interface ClusterOptions {
  /** Default 3. */
  brokers?: number;
  /** The first broker shares the name server's process. */
  combined?: boolean;
  segmentBytes?: number;
}

export interface LogLine {
  machine: string;
  level: string;
  fields: Record<string, unknown>;
  text: string;
}

/** A name server and brokers on one simulated network. */
export class Cluster {
  readonly network: SimulatedNetwork;
  readonly nameServer: Machine;
  readonly brokers: Machine[] = [];
  readonly logs: LogLine[] = [];
  guarding = true;
  private readonly segmentBytes: number;
  private readonly highestCommitted = new Map<number, number>();
  private lastRecords: ShardRecord[] = [];

  constructor(
    readonly world: World,
    { brokers = 3, combined = false, segmentBytes = 16 * 1024 }: ClusterOptions = {},
  ) {
    this.network = new SimulatedNetwork(world);
    this.network.refused = (error) => this.rejectBug(error);
    this.segmentBytes = segmentBytes;
    this.nameServer = combined ? this.add("main", { role: "both" }) : this.add("ns", { role: "nameserver" });
    if (combined) this.brokers.push(this.nameServer);
    while (this.brokers.length < brokers) this.brokers.push(this.add("abcde"[this.brokers.length]!));
  }

  get machines(): Machine[] {
    return [...new Set([this.nameServer, ...this.brokers])];
  }

  /** As the name server has them, or had them when it was last seen. */
  get records(): ShardRecord[] {
    return (this.lastRecords = this.nameServer.roles?.nameServer.shards() ?? this.lastRecords);
  }

  /** A machine that is not started, and not counted among the brokers. */
  add(name: string, options: Partial<MachineOptions> = {}): Machine {
    return new Machine(name, this.world, this.network, {
      role: "broker",
      nameServer: this.nameServer?.name,
      segmentBytes: this.segmentBytes,
      log: (machine, level, fields, text) => {
        this.logs.push({ machine, level, fields, text });
        this.world.note(`${machine} ${level}: ${text}`, fields);
        this.rejectBug(fields.err);
      },
      ...options,
    });
  }

  async start(): Promise<void> {
    for (const machine of this.machines) machine.start();
    await this.healthy();
  }

  record(shard: number): ShardRecord {
    return this.records.find(({ id }) => id === shard)!;
  }

  machine(name: string): Machine {
    return this.network.hosts.get(name) as Machine;
  }

  leaderOf(shard: number): Machine {
    return this.machine(this.record(shard).leader);
  }

  followersOf(shard: number): Machine[] {
    const { replicas, leader } = this.record(shard);
    return replicas.filter((name) => name !== leader).map((name) => this.machine(name));
  }

  count(text: string): number {
    return this.logs.filter((line) => line.text.includes(text)).length;
  }

  /** Through the name server alone: the shards hear of it from there. */
  async topic(init: TopicInit): Promise<TopicDefinition> {
    return (await this.nameServer.roles!.nameServer.createTopic(newTopic(create(TopicSchema, init)))).topic;
  }

  group(topic: TopicDefinition, init: GroupInit): Promise<GroupRef> {
    const settings = newGroup(create(GroupSchema, { topic: topic.settings!.name, ...init }));
    return this.nameServer.roles!.nameServer.createGroup(topic.id, settings);
  }

  /** Asks the name server until it answers. */
  async askNameServer<T>(order: (nameServer: NameServer) => Promise<T>): Promise<T> {
    const { world, nameServer } = this;
    for (; ; await world.sleep(100)) {
      const { roles, process } = nameServer;
      if (!roles || !process) continue;
      const answer = await new Promise<{ value: T } | undefined>((resolve) => {
        world.after(3000, () => resolve(undefined));
        process.schedule(0, () => {
          order(roles.nameServer).then(
            (value) => resolve({ value }),
            (error) => this.rejectBug(error),
          );
        });
      });
      if (answer) return answer.value;
    }
  }

  /** What keeps the cluster from full health, if anything does. */
  ailment(): string | undefined {
    const down = this.machines.find(({ roles }) => !roles);
    if (down) return `${down.name} is down`;
    if (this.records.filter(({ single }) => !single).length < this.brokers.length) return "a shard is missing";
    for (const { id, leader, replicas, inSync, single, version } of this.records) {
      if (inSync.length < (single ? 1 : Math.min(3, this.brokers.length)))
        return `shard ${id} has only ${inSync.join()}`;
      for (const name of replicas) {
        const report = this.machine(name).replica(id)?.report();
        if (report?.fitness !== Fitness.FIT) return `shard ${id} is not fit on ${name}`;
        if (report.version !== version) return `${name} has an old record of shard ${id}`;
        if (report.serving !== (name === leader)) return `shard ${id} is not served by ${leader} alone`;
        if (report.serving && Object.keys(report.lag).length < replicas.length - 1)
          return `shard ${id} lacks a follower`;
      }
    }
    return undefined;
  }

  healthy(limitMs?: number): Promise<void> {
    const what = () => `full health, but ${this.ailment()}`;
    return this.world.until(what, () => !this.ailment(), limitMs, 50);
  }

  /** By broker: where its log ends, and a checksum of each segment that no replica has deleted. */
  digests(shard: number): Map<string, string> {
    const replicas = this.record(shard).replicas.map((name) => this.machine(name));
    const lists = replicas.map((machine) => machine.files(shard, ".log"));
    const shared = lists[0]!.filter((path) => lists.every((list) => list.includes(path)));
    return new Map(
      replicas.map((machine) => {
        const end = machine.replica(shard)?.engine?.log.syncedPosition ?? 0;
        const sums = shared.map((path) => {
          const bytes = machine.disk.getFile(path).subarray(0, Math.max(0, end - baseOf(path)));
          return bytes.length > 0 ? `${baseOf(path)}:${crc32(bytes)}` : "";
        });
        return [machine.name, [end, ...sums].join(" ").trim()];
      }),
    );
  }

  isIdentical(shard: number): boolean {
    return new Set(this.digests(shard).values()).size === 1;
  }

  /** Resolves at a moment of full health at which every shard's replicas hold the same bytes. */
  converged(): Promise<void> {
    const differing = () => this.records.find(({ id }) => !this.isIdentical(id));
    const what = () => `identical logs, but ${this.ailment() ?? [...this.digests(differing()!.id)].join("\n")}`;
    return this.world.until(what, () => !this.ailment() && !differing(), 30_000, 100);
  }

  /** Keeps checking the rule that a failover needs: a replica that could be elected has synced all that was ever committed. */
  guard(): void {
    this.world.after(this.world.between(0, 40), () => this.guard());
    if (!this.nameServer.roles || !this.guarding) return;
    for (const { id, replicas, inSync } of this.records) {
      let committed = this.highestCommitted.get(id) ?? 0;
      for (const name of replicas)
        committed = Math.max(committed, this.machine(name).replica(id)?.engine?.committed ?? 0);
      this.highestCommitted.set(id, committed);
      for (const name of inSync) {
        const replica = this.machine(name).replica(id);
        const synced = replica?.engine?.log.syncedPosition ?? Infinity;
        if (synced >= committed || replica!.report().fitness === Fitness.UNSPECIFIED) continue;
        throw new Error(`${name} could lead shard ${id} with ${synced} bytes, though ${committed} are committed`);
      }
    }
  }

  /** No fault excuses a broken invariant, or any other error that the product did not foresee. */
  rejectBug(error: unknown): void {
    const isForeseen = error instanceof GantryError ? error.code !== "INTERNAL" : !(error instanceof Error);
    if (!isForeseen && !String(error).includes("simulated")) this.world.fail((error as Error).cause ?? error);
  }
}

export function baseOf(segmentPath: string): number {
  return Number(/(\d+)\.log$/.exec(segmentPath)![1]);
}

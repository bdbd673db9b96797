import { setTimeout as sleep } from "node:timers/promises";
import type { Command } from "commander";
import { formatDuration, formatSize, parseSize } from "../../../common/model/quantities.js";
import type { Admin, ClusterSettings, DrainProgress } from "../../../client/index.js";
import { addClientOptions, type ClientOptions, commandLine, withClient } from "../../client.js";
import { confirm, type ConfirmOptions } from "../../output/confirm.js";
import { CommandError } from "../../errors.js";
import { addExamples, argument, duration, integer, nonEmpty, orUnlimited, yesOption } from "../../options.js";
import { fields, note, printResult } from "../../output/output.js";
import { counted } from "../../../common/util/count-text.js";
import { describeLoss, FEWER_REPLICAS, replicasLeft } from "../../../common/model/reports/cluster-changes.js";

const POLL_MS = 250;
const PROGRESS_MS = 1000;
/** A drain is reported as stuck only after this long, so that a broker has time to restart. */
const OBSTACLE_MS = 30_000;
const FORCED_START_MS = 30_000;

type Options = ClientOptions & ConfirmOptions;

export function formatDrain({ leaders, copies: replicas, bytes }: DrainProgress): string {
  const held = `${counted(leaders, "leader")} and ${counted(replicas, "replica")} left`;
  return bytes > 0 ? `${held}, ${formatSize(bytes)} to copy` : held;
}

async function awaitDrain(admin: Admin, name: string, options: Options): Promise<void> {
  let shown = { line: "", atMs: -Infinity };
  for (let clearAtMs = performance.now(); ; await sleep(POLL_MS)) {
    const broker = (await admin.describeCluster()).brokers.find((one) => one.name === name);
    if (!broker || broker.drain?.copies === 0) return;
    const nowMs = performance.now();
    // The server that answers may not have heard of the drain yet.
    const obstacle = broker.drain ? broker.drain.obstacle : "The drain was undone.";
    if (!obstacle) clearAtMs = nowMs;
    if (nowMs - clearAtMs >= (broker.drain ? OBSTACLE_MS : 2 * PROGRESS_MS)) {
      const undo = `The drain goes on when it can; to undo it: ${commandLine(options, "cluster", "undrain", name)}`;
      throw new CommandError(`Broker ${name} is not drained. ${obstacle}${broker.drain ? `\n${undo}` : ""}`);
    }
    const line = broker.drain && `Draining ${name}: ${formatDrain(broker.drain)}. ${obstacle ?? ""}`.trim();
    if (!line || line === shown.line || nowMs - shown.atMs < PROGRESS_MS) continue;
    note(line);
    shown = { line, atMs: nowMs };
  }
}

async function drain(name: string, options: Options & { wait: boolean }): Promise<void> {
  await withClient(options, async ({ admin }) => {
    const left = replicasLeft(await admin.describeCluster(), name);
    if (left === 1) await confirm(options, `drain broker ${name}${FEWER_REPLICAS[left]}`);
    await admin.drainBroker(name);
    if (left) note(`No broker is free to take the replicas of ${name}${FEWER_REPLICAS[left]}.`);
    if (options.wait) await awaitDrain(admin, name, options);
  });
  await printResult(
    options,
    { broker: name, drained: options.wait },
    options.wait
      ? `Broker ${name} is drained. Take it out of the cluster with: ${commandLine(options, "cluster", "remove", name)}`
      : `Broker ${name} is draining. Watch it with: ${commandLine(options, "cluster", "status")}`,
  );
}

async function undrain(name: string, options: Options): Promise<void> {
  await withClient(options, ({ admin }) => admin.undrainBroker(name));
  await printResult(options, { broker: name, drained: false }, `Broker ${name} takes leaders and replicas again.`);
}

async function remove(name: string, options: Options): Promise<void> {
  await withClient(options, async ({ admin }) => {
    const cluster = await admin.describeCluster();
    const left = replicasLeft(cluster, name);
    if (cluster.brokers.some((one) => one.name === name))
      await confirm(options, `move everything off broker ${name} and remove it${left ? FEWER_REPLICAS[left] : ""}`);
    await admin.drainBroker(name);
    await awaitDrain(admin, name, options);
    await admin.removeBroker(name);
  });
  await printResult(options, { broker: name, removed: true }, `Removed broker ${name}.`);
}

async function forceLeader(shard: number, options: Options & { broker?: string; dryRun?: boolean }): Promise<void> {
  await withClient(options, async ({ admin }) => {
    const preview = await admin.previewForcedLeader({ shard, ...(options.broker && { broker: options.broker }) });
    const result = { ...preview, newestKeptAt: preview.newestKeptAt ?? null, forced: !options.dryRun };
    if (options.dryRun) return printResult(options, result, describeLoss(preview));
    note(...describeLoss(preview));
    await confirm(options, `give those messages up and make broker ${preview.broker} lead shard ${shard}`);
    const forced = await admin.forceLeader(preview);
    const hasOpened = async (): Promise<boolean> =>
      (await admin.describeCluster()).shards.some(({ id, epoch }) => id === shard && epoch > forced.epoch);
    for (const dueMs = performance.now() + FORCED_START_MS; !(await hasOpened()); await sleep(POLL_MS)) {
      if (performance.now() < dueMs) continue;
      throw new CommandError(
        `Broker ${preview.broker} was made the leader, but has not opened the shard. See its log.`,
      );
    }
    return printResult(options, result, `Broker ${preview.broker} leads shard ${shard}.`);
  });
}

interface ConfigureOptions extends Options {
  copyRate?: number;
  replaceAfter?: number;
  rebalanceAfter?: number;
}

async function configure(options: ConfigureOptions): Promise<void> {
  const { copyRate: copyBytesPerSecond, replaceAfter: replaceAfterMs, rebalanceAfter: rebalanceAfterMs } = options;
  const given = { copyBytesPerSecond, replaceAfterMs, rebalanceAfterMs };
  const settings = await withClient(options, ({ admin }) => admin.configureCluster(given as Partial<ClusterSettings>));
  const after = (ms: number): string => (ms > 0 ? formatDuration(ms) : "never");
  await printResult(
    options,
    settings,
    fields({
      "Copy rate": settings.copyBytesPerSecond > 0 ? `${formatSize(settings.copyBytesPerSecond)}/s` : "unlimited",
      "Replace after": after(settings.replaceAfterMs),
      "Rebalance after": after(settings.rebalanceAfterMs),
    }),
  );
}

export function registerClusterChanges(cluster: Command): void {
  const add = (command: Command, asks: boolean, ...examples: string[]): Command =>
    addExamples(addClientOptions(command.addOption(yesOption({ asks }))), ...examples);
  const onBroker = (name: string, description: string): Command =>
    cluster.command(name).description(description).argument("<broker>", "the broker's name");
  add(
    onBroker("drain", "Move a broker's leaders and replicas to other brokers")
      .option("--no-wait", "return at once; the drain goes on")
      .action(drain),
    true,
    "gantry cluster drain a",
  );
  add(
    onBroker("undrain", "Let a drained or removed broker take leaders and replicas again").action(undrain),
    false,
    "gantry cluster undrain a",
  );
  add(
    onBroker("remove", "Drain a broker and take it out of the cluster").action(remove),
    true,
    "gantry cluster remove a",
  );
  add(
    cluster
      .command("force-leader")
      .description("Give up a shard's lost replicas, and continue with what is left")
      .argument("<shard>", "the shard's number", integer)
      .option("--broker <name>", "the new leader; by default the one with the newest replica", nonEmpty)
      .option("--dry-run", "only say what would be lost")
      .action(forceLeader),
    true,
    "gantry cluster force-leader 2 --dry-run",
  );
  const rate = argument((text: string): number => parseSize(text.replace(/\/s\s*$/i, "")));
  add(
    cluster
      .command("configure")
      .description("Show or change how replicas and leaders move")
      .option(
        "--copy-rate <size>",
        "what a broker may send to new replicas each second, or unlimited",
        orUnlimited(rate),
      )
      .option(
        "--replace-after <duration>",
        "when a dead broker's replicas are replaced, or never",
        orUnlimited(duration),
      )
      .option("--rebalance-after <duration>", "when a returned broker gets its share, or never", orUnlimited(duration))
      .action(configure),
    false,
    "gantry cluster configure --copy-rate 200MiB --replace-after 30m",
  );
}

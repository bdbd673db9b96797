// A name server and three brokers on this machine, for trying out.
import { once } from "node:events";
import { mkdir } from "node:fs/promises";
import { join, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import type { ClusterDescription } from "../../../client/index.js";
import { quote } from "../../../common/model/errors.js";
import { formatAddress, isWildcard, parseAddress } from "../../../common/rpc/address.js";
import { announce, launcher } from "./announce.js";
import { ChildServer } from "./child-server.js";
import { commandLine, withClient } from "../../client.js";
import { CommandError, UsageError } from "../../errors.js";
import { note, table } from "../../output/output.js";
import { stopSignal } from "../../stop-signal.js";
import { shellWord } from "../../../common/model/reports/commands.js";

export interface LocalOptions {
  data: string;
  listen: string;
  json?: boolean;
}

const BROKERS = ["a", "b", "c"];
/** Leaves each server the ports just after its own. */
const PORT_STEP = 10;
const POLL_MS = 100;

/** The brokers' addresses. Port 0 lets each pick its own. */
function brokerAddresses(listen: string): string[] {
  const { host, port } = parseAddress(listen);
  if (isWildcard(host) || port + BROKERS.length * PORT_STEP > 65_535) {
    throw new UsageError(`--listen ${listen} needs a host that can be dialled, and room for 30 ports after its own.`);
  }
  return BROKERS.map((_, index) => formatAddress({ host, port: port && port + (index + 1) * PORT_STEP }));
}

/** After a restart the in-sync sets are those of the last run. A known lag shows that the leader has connected to the follower. */
function isInSync({ shards }: ClusterDescription): boolean {
  const replicated = shards.filter(({ single }) => !single);
  return (
    replicated.length >= BROKERS.length &&
    replicated.every(
      ({ leader, inSync, lagBytes }) =>
        inSync.length >= BROKERS.length && inSync.every((name) => name === leader || name in lagBytes),
    )
  );
}

function inSync(server: string, signal: AbortSignal): Promise<void> {
  return withClient({ server }, async ({ admin }) => {
    while (!isInSync(await admin.describeCluster({ signal }))) await sleep(POLL_MS, undefined, { signal });
  });
}

function welcome(servers: ChildServer[], addresses: string[], data: string, asJson: boolean): string[] {
  const nodes = servers.map(({ name, pid }, index) => ({ name, address: addresses[index]!, pid }));
  if (asJson) return [JSON.stringify({ data, nameServer: nodes[0], brokers: nodes.slice(1) })];
  const hint = (...words: (string | number)[]): string =>
    `  ${launcher()}${commandLine({ server: addresses[0] }, ...words)}`;
  return [
    ...table(
      ["PROCESS", "ADDRESS", "PID"],
      nodes.map(({ name, address, pid }) => [name, address, String(pid)]),
    ),
    "",
    `The cluster is ready, with its data and logs in ${data}`,
    `Console: ${servers[0]!.url}`,
    "Try it from another terminal, kill a broker, and try again. Ctrl-C stops it.",
    hint("topic", "create", "orders"),
    hint("send", "orders", "hello"),
    hint("consume", "orders", "--group", "billing", "--count", 1),
    hint("cluster", "status"),
  ];
}

export async function runLocalCluster({ listen, json = false, ...options }: LocalOptions): Promise<void> {
  const listens = brokerAddresses(listen);
  const data = resolve(options.data);
  await mkdir(data, { recursive: true }).catch((error: NodeJS.ErrnoException) => {
    throw new CommandError(`Cannot use ${quote(data)} (${error.code}). Choose another directory with --data.`);
  });
  const stop = stopSignal();
  const stopped = once(stop, "abort").then(() => undefined);
  const over = new AbortController();
  const servers: ChildServer[] = [];
  const start = (name: string, ...words: string[]): Promise<string> => {
    servers.push(new ChildServer(name, [...words, "--data", join(data, name)], join(data, `${name}.log`)));
    return servers.at(-1)!.listening;
  };
  const startAll = async (): Promise<string[]> => {
    const nameServer = await start("nameserver", "nameserver", "--listen", listen);
    over.signal.throwIfAborted();
    const starting = BROKERS.map((name, index) =>
      start(name, "broker", "--name", name, "--nameserver", nameServer, "--listen", listens[index]!),
    );
    const deaths = servers.map(async (server): Promise<never> => {
      throw server.failure(await server.ended);
    });
    const [brokers] = await Promise.race([
      Promise.all([Promise.all(starting), inSync(nameServer, over.signal)]),
      ...deaths,
    ]);
    return [nameServer, ...brokers];
  };
  try {
    const addresses = await Promise.race([startAll(), stopped]);
    if (!addresses) return;
    announce(...welcome(servers, addresses, data, json));
    const endings = servers.map(async ({ name, words, ended }, index): Promise<void> => {
      const how = await ended;
      const again = words.with(words.indexOf("--listen") + 1, addresses[index]!).map(shellWord);
      if (stop.aborted) return;
      note(`The process "${name}" ended (${how}). Start it again with:`, `  ${launcher()}gantry ${again.join(" ")}`);
    });
    await Promise.race([stopped, Promise.all(endings)]);
    if (!stop.aborted) throw new CommandError("Every process of the cluster has ended.");
  } finally {
    over.abort();
    // The name server goes first, so that it does not take the brokers' stops for failures and move their shards.
    await servers[0]?.stop();
    await Promise.all(servers.slice(1).map((server) => server.stop()));
  }
}

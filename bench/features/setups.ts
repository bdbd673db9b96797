// One broker or three, open or with TLS and authentication, with every port on.
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { type Client, connect } from "../../src/client/index.js";
import { GANTRY_COMMAND } from "../broker.js";
import { untilInSync } from "../cluster.js";
import { accepting, HOST, type Stage } from "../peers/servers/stage.js";

export interface Setup {
  id: string;
  title: string;
  brokers: 1 | 3;
  secure: boolean;
}

export interface Endpoints {
  grpc: string;
  http: string;
  gateway: string;
  /** The last arguments of a client: the authority's file and a credential, or none. */
  token: string[];
  accessKey: string[];
  client: Client;
}

export const SETUPS: Setup[] = [
  { id: "one", title: "One broker", brokers: 1, secure: false },
  { id: "one-secure", title: "One broker, with TLS and authentication", brokers: 1, secure: true },
  { id: "three", title: "Three brokers", brokers: 3, secure: false },
  { id: "three-secure", title: "Three brokers, with TLS and authentication", brokers: 3, secure: true },
];

/** The first broker's. Each further one adds 1. */
const PORTS = { listen: 7440, http: 7450, rocketmq: 7460 };
const NAME_SERVER_PORT = 7430;
/** A new access key reaches the brokers a moment after the name server has stored it. */
const SPREAD_MS = 200;

function gantry(...args: string[]): string {
  return execFileSync(process.execPath, [GANTRY_COMMAND, ...args], { encoding: "utf8", stdio: "pipe" }).trim();
}

/** The servers end with the stage. */
export async function startSetup(stage: Stage, { brokers, secure }: Setup): Promise<Endpoints> {
  const [tls, key] = [join(stage.directory, "tls"), join(stage.directory, "gantry.key")];
  const caFile = join(tls, "ca.pem");
  if (secure) gantry("tls", "init", "--out", tls, "--hosts", HOST);
  const start = (role: string, name: string, port: number, flags: string[]): Promise<void> => {
    const security = secure ? ["--cluster-key", key, "--tls-dir", tls] : [];
    const data = ["--data", join(stage.directory, name)];
    return accepting(stage.start([GANTRY_COMMAND, role, ...data, ...security, ...flags]), port);
  };
  const ports = (index: number): string[] =>
    Object.entries(PORTS).flatMap(([flag, port]) => [`--${flag}`, `${HOST}:${port + index}`]);

  const nameServer = `${HOST}:${NAME_SERVER_PORT}`;
  if (brokers === 1) await start("serve", "data", PORTS.rocketmq, ports(0));
  else {
    await start("nameserver", "nameserver", NAME_SERVER_PORT, ["--listen", nameServer]);
    for (const [index, name] of ["a", "b", "c"].entries())
      await start("broker", name, PORTS.rocketmq + index, [
        "--name",
        name,
        "--nameserver",
        nameServer,
        ...ports(index),
      ]);
  }

  const [grpc, http, gateway] = Object.values(PORTS).map((port) => `${HOST}:${port}`) as [string, string, string];
  const token = secure && gantry("token", "bootstrap", "--cluster-key", key, "--server", grpc, "--tls-ca", caFile);
  const client = connect(grpc, token ? { token, tls: { ca: readFileSync(caFile) } } : {});
  if (brokers === 3) await untilInSync(client);
  if (!token) return { grpc, http, gateway, token: [], accessKey: [], client };
  const { id, secret } = await client.access.createAccessKey({ principal: "admin" });
  await sleep(SPREAD_MS);
  return { grpc, http, gateway, token: [caFile, token], accessKey: [id, secret], client };
}

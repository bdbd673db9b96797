import { join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import type { Client } from "../../../src/client/index.js";
import { Broker, TURN_PROBE, turnReader } from "../../broker.js";
import { Cluster } from "../../cluster.js";
import type { Child } from "../../processes.js";
import type { Settings } from "../workloads.js";
import { startRemotingDriver } from "./rocketmq.js";
import { HOST, type Running, type Server, type Stage } from "./stage.js";

const SDK_DRIVER = fileURLToPath(new URL("../node/gantry.js", import.meta.url));
/** RocketMQ has the usual ports. */
const GATEWAY = `${HOST}:18081`;
const REMOTING = `${HOST}:19876`;

export interface Setup {
  brokers?: 1 | 3;
  /** The last release, with its own SDK. */
  release?: boolean;
  /** The broker reports its longest turns. */
  probed?: boolean;
  gateway?: boolean;
  /** RocketMQ's classic client, which makes its topics as it does on RocketMQ. */
  remoting?: boolean;
}

const buildOf = ({ release }: Setup): string => (release ? "release" : "gantry");

function running(stage: Stage, setup: Setup, brokers: Child[], address: string, { admin }: Client): Running {
  if (setup.remoting) return { brokers, startDriver: () => startRemotingDriver(stage, 0, REMOTING) };
  if (!setup.gateway) {
    const sdk = setup.release ? [pathToFileURL(join(stage.releaseRoot, "dist/src/client/index.js")).href] : [];
    const args = [...stage.profileFlags(`${buildOf(setup)}-client`), SDK_DRIVER, address, ...sdk];
    const probe = setup.probed && { longestTurnMs: turnReader(brokers[0]!) };
    return { brokers, canReplay: true, startDriver: () => stage.nodeDriver(args), ...probe };
  }
  return {
    brokers,
    startDriver: () => stage.javaDriver("rocketmq-grpc", ["RocketMqGrpcDriver", GATEWAY]),
    async createTopic({ topic, queues }: Settings): Promise<void> {
      await admin.createTopic({ name: topic, queues });
      await admin.createGroup({ name: topic, topic });
    },
  };
}

export function gantry(setup: Setup): Server {
  return (stage, use) => {
    if (setup.brokers === 3) {
      return Cluster.with((cluster) => {
        const brokers = ["a", "b", "c"].map((name) => cluster.process(name));
        return use(running(stage, setup, brokers, cluster.address, cluster.client));
      });
    }
    const options = {
      nodeFlags: [...(setup.probed ? ["--import", TURN_PROBE] : []), ...stage.profileFlags(`${buildOf(setup)}-broker`)],
      serveFlags: [
        ...(setup.gateway ? ["--rocketmq", GATEWAY] : []),
        ...(setup.remoting ? ["--rocketmq-remoting", REMOTING] : []),
      ],
      ...(setup.release && { command: join(stage.releaseRoot, "dist/src/cli/main.js") }),
    };
    return Broker.with(options, ({ process, address, client }) =>
      use(running(stage, setup, [process], address, client)),
    );
  };
}

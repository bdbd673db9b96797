import { join } from "node:path";
import type { Child } from "../../processes.js";
import { Driver } from "../driver.js";
import type { Settings } from "../workloads.js";
import { HOST, type Stage, type Use } from "./stage.js";

type Flush = "SYNC_FLUSH" | "ASYNC_FLUSH";

const NAME_SERVER = `${HOST}:9876`;
const MASTER_PORT = 10_911;
/** A broker also takes the ports 2 below and 1 above its own. */
const PORT_STEP = 10;
const PROXY_PORT = 8081;
/** As in runbroker.sh. */
const JVM = [
  "-XX:+UseG1GC",
  "-XX:G1HeapRegionSize=16m",
  "-XX:G1ReservePercent=25",
  "-XX:InitiatingHeapOccupancyPercent=30",
  "-XX:SoftRefLRUPolicyMSPerMB=0",
];

async function startNameServer(stage: Stage): Promise<void> {
  const config = stage.properties("namesrv", { bindAddress: HOST });
  const main = ["org.apache.rocketmq.namesrv.NamesrvStartup", "-c", config];
  await stage.java("rocketmq", "256m", ["-XX:TieredStopAtLevel=1", ...main]).printed(/boot success/);
}

function brokerConfig(stage: Stage, id: number, flush: Flush, replicas: number): string {
  return stage.properties(`broker-${id}`, {
    namesrvAddr: NAME_SERVER,
    brokerName: "bench",
    brokerId: id,
    brokerIP1: HOST,
    brokerIP2: HOST,
    listenPort: MASTER_PORT + id * PORT_STEP,
    storePathRootDir: join(stage.directory, `store-${id}`),
    flushDiskType: flush,
    ...(replicas > 0 && {
      brokerRole: id === 0 ? "SYNC_MASTER" : "SLAVE",
      totalReplicas: replicas + 1,
      inSyncReplicas: replicas + 1,
      haTransferBatchSize: 1024 * 1024,
      slaveTimeout: 30_000,
    }),
    // By default, a send that waits for 200 ms is refused.
    brokerFastFailureEnable: false,
    osPageCacheBusyTimeOutMills: 30_000,
    syncFlushTimeout: 30_000,
    // By default, a pull returns 32 messages, or 8 from the disk.
    maxTransferCountOnMessageInMemory: 1024,
    maxTransferCountOnMessageInDisk: 1024,
    maxTransferBytesOnMessageInMemory: 2 * 1024 * 1024,
    maxTransferBytesOnMessageInDisk: 2 * 1024 * 1024,
    diskMaxUsedSpaceRatio: 95,
  });
}

/** `address` is a port that is both name server and broker, in place of RocketMQ's two. */
export function startRemotingDriver(stage: Stage, replicas: number, address?: string): Child {
  const addresses = [address ?? NAME_SERVER, address ?? `${HOST}:${MASTER_PORT}`];
  return stage.javaDriver("rocketmq", ["RocketMqDriver", ...addresses, String(replicas)]);
}

export async function withRocketMq(stage: Stage, flush: Flush, replicas: number, use: Use): Promise<void> {
  await startNameServer(stage);
  const start = async (id: number): Promise<Child> => {
    const main = ["org.apache.rocketmq.broker.BrokerStartup", "-c", brokerConfig(stage, id, flush, replicas)];
    const broker = stage.java("rocketmq", "2g", [...JVM, ...main]);
    await broker.printed(/boot success/);
    return broker;
  };
  // A replica learns of its master as it registers.
  const master = await start(0);
  const others = await Promise.all(Array.from({ length: replicas }, (_, index) => start(index + 1)));
  await use({ brokers: [master, ...others], startDriver: () => startRemotingDriver(stage, replicas) });
}

/** The proxy in local mode, which is the faster one: the broker runs inside it. */
export async function withRocketMqProxy(stage: Stage, use: Use): Promise<void> {
  await startNameServer(stage);
  const config = { rocketMQClusterName: "DefaultCluster", grpcServerPort: PROXY_PORT };
  const proxy = stage.java("rocketmq", "2g", [
    ...JVM,
    "org.apache.rocketmq.proxy.ProxyStartup",
    ...["-pm", "local", "-n", NAME_SERVER],
    ...["-bc", brokerConfig(stage, 0, "SYNC_FLUSH", 0), "-pc", stage.write("proxy.json", JSON.stringify(config))],
  ]);
  await proxy.printed(/startup successfully/);
  const admin = new Driver(startRemotingDriver(stage, 0));
  await use({
    brokers: [proxy],
    startDriver: () => stage.javaDriver("rocketmq-grpc", ["RocketMqGrpcDriver", `${HOST}:${PROXY_PORT}`]),
    createTopic: (settings: Settings) => admin.setUp("create", settings),
  });
}

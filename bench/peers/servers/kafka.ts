import { join } from "node:path";
import { accepting, HOST, type Stage, type Use } from "./stage.js";

const [PORT, CONTROLLER_PORT] = [9092, 9093];
const QUIET = "-Dorg.slf4j.simpleLogger.defaultLogLevel=error";
/** As in kafka-run-class.sh. */
const JVM = [
  "-XX:+UseG1GC",
  "-XX:MaxGCPauseMillis=20",
  "-XX:InitiatingHeapOccupancyPercent=35",
  "-XX:+ExplicitGCInvokesConcurrent",
];

export async function withKafka(stage: Stage, flush: "never" | "every-append", use: Use): Promise<void> {
  const config = stage.properties("kafka", {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.quorum.voters": `1@${HOST}:${CONTROLLER_PORT}`,
    "controller.listener.names": "CONTROLLER",
    listeners: `PLAINTEXT://${HOST}:${PORT},CONTROLLER://${HOST}:${CONTROLLER_PORT}`,
    "log.dirs": join(stage.directory, "data"),
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 8,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 8,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "share.coordinator.state.topic.num.partitions": 8,
    // By default, 2,000 messages of a partition may be in flight, and a new member waits 5 s for its partitions.
    "group.share.partition.max.record.locks": 10_000,
    "group.share.max.partition.max.record.locks": 10_000,
    "group.share.heartbeat.interval.ms": 200,
    "group.share.min.heartbeat.interval.ms": 200,
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "message.max.bytes": 4 * 1024 * 1024,
    ...(flush === "every-append" && { "log.flush.interval.messages": 1 }),
  });
  const format = ["kafka.tools.StorageTool", "format", "--config", config, "--cluster-id", "Z2FudHJ5LWJlbmNobWFyaw"];
  const formatting = stage.java("kafka", "256m", [QUIET, "-XX:TieredStopAtLevel=1", ...format]);
  for await (const _line of formatting.lines());
  stage.startedMs = performance.now();
  const server = stage.java("kafka", "2g", [QUIET, ...JVM, "kafka.Kafka", config]);
  await accepting(server, PORT);
  await use({
    brokers: [server],
    startDriver: () => stage.javaDriver("kafka", [QUIET, "KafkaDriver", `${HOST}:${PORT}`]),
  });
}

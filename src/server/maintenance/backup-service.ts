/** A node's side of `gantry backup`: it hands out the metadata, and the logs that it leads, as it would to a follower. */
import type { DescMessage, MessageInitShape } from "@bufbuild/protobuf";
import {
  Backup,
  type DescribeLogRequest,
  type HoldOutboxRequest,
  type ReadLogRequest,
  type ReadLogResponseSchema,
  type ReadMetadataResponseSchema,
} from "../../../gen/gantry/peer/v1/backup_pb.js";
import type { Broker } from "../../cluster/broker/broker.js";
import type { NameServer } from "../../cluster/nameserver/name-server.js";
import { entryBytes } from "../../cluster/nameserver/store/store-change.js";
import { RangeSet } from "../../common/util/range-set.js";
import { inParts, PART_BYTES } from "../../common/model/cluster/sizes.js";
import { GantryError } from "../../common/model/errors.js";
import type { ServerStream } from "../../common/rpc/server/server-stream.js";
import { implement, type ServiceImplementation } from "../../common/rpc/server/service.js";
import type { ShardEngine } from "../../engine/shard/shard-engine.js";

const BUFFERED_BYTES_MAX = 2 * PART_BYTES;

interface BackupSource {
  readonly nameServer: Pick<NameServer, "allowsFormat" | "clusterId" | "contents">;
  readonly broker?: Pick<Broker, "shard" | "engines"> | undefined;
  readonly brokerName?: string | undefined;
}

/** Reads no further ahead than the caller takes. */
async function sendAll<Output extends DescMessage>(
  responses: Iterable<MessageInitShape<Output>> | AsyncIterable<MessageInitShape<Output>>,
  stream: ServerStream<Output>,
): Promise<void> {
  stream.onClose((): void => stream.onFlush?.());
  for await (const response of responses) {
    stream.send(response);
    while (!stream.closed && stream.bufferedBytes > BUFFERED_BYTES_MAX)
      await new Promise<void>((resolve) => (stream.onFlush = resolve));
    if (stream.closed) return;
  }
  stream.end();
}

function* metadataParts({
  nameServer,
  brokerName,
}: BackupSource): Generator<MessageInitShape<typeof ReadMetadataResponseSchema>> {
  if (!nameServer.allowsFormat(2)) {
    throw new GantryError(
      "FORMAT_UNSUPPORTED",
      "A cluster with a node of release 0.1.0 cannot be backed up as a whole.",
      {
        hint: "Until every node is upgraded, back up each directory with: gantry backup --data DIR --to DIR",
      },
    );
  }
  const { entries, revision } = nameServer.contents();
  for (const part of inParts(entries, entryBytes)) {
    const puts = part.map(({ key, value }) => ({ key, value }));
    yield { part: { revision: BigInt(revision), puts }, broker: brokerName };
  }
}

function notLeader(shard: number): GantryError {
  return new GantryError("NOT_LEADER", `Shard ${shard} is changing its leader.`, { retryable: true });
}

function ledEngine(
  { nameServer, broker }: BackupSource,
  request: DescribeLogRequest | HoldOutboxRequest | ReadLogRequest,
): ShardEngine {
  const { clusterId, shard } = request;
  if (clusterId !== nameServer.clusterId)
    throw new GantryError("PERMISSION_DENIED", "This broker belongs to another cluster.", { hint: "Check --server." });
  const engine = broker?.shard(shard) && broker.engines().get(shard);
  if (!engine || ("epoch" in request && request.epoch !== engine.log.lastEpoch)) throw notLeader(shard);
  return engine;
}

async function* rangeOf({ log, committed }: ShardEngine, start: number, end: number): AsyncGenerator<Buffer> {
  if (!Number.isInteger(start) || start < 0 || end > committed)
    throw new GantryError("INVALID_ARGUMENT", "The range is not within the committed log.");
  while (start < end) {
    const bytes = await log.readRaw(start, Math.min(PART_BYTES, end - start));
    if (typeof bytes === "string") return;
    yield bytes;
    start += bytes.length;
  }
}

async function* logParts(
  source: BackupSource,
  request: ReadLogRequest,
): AsyncGenerator<MessageInitShape<typeof ReadLogResponseSchema>> {
  const engine = ledEngine(source, request);
  const { what, shard } = request;
  const held = new RangeSet();
  if (what.case === "snapshot") held.addPairs(what.value.held);
  const chunks =
    what.case === "range" ? rangeOf(engine, what.value.start, what.value.end) : engine.log.snapshotTransfer(held);
  for await (const bytes of chunks) {
    for (let at = 0; at < bytes.length; at += PART_BYTES)
      yield { bytes: bytes.subarray(at, at + PART_BYTES), more: at + PART_BYTES < bytes.length };
    // A replica that has stopped leading may close its log at any time.
    if (ledEngine(source, request) !== engine) throw notLeader(shard);
  }
}

export function backupService(source: BackupSource): ServiceImplementation {
  const service = implement(Backup, {
    readMetadata: (_, stream) => sendAll(metadataParts(source), stream),
    describeLog(request: DescribeLogRequest) {
      const { log, committed } = ledEngine(source, request);
      return { epochs: [...log.epochStarts()], committed };
    },
    holdOutbox(request: HoldOutboxRequest) {
      const { outboxHold } = ledEngine(source, request);
      if (!outboxHold) throw notLeader(request.shard);
      if (request.release) return { wasUnbroken: outboxHold.release(request.token) };
      outboxHold.begin(request.token);
      return {};
    },
    readLog: (request, stream) => sendAll(logParts(source, request), stream),
  });
  return { ...service, unlisted: true };
}

/** Reads a PullResponse down to the headers of its runs, and leaves their messages encoded. */
import { type PullResponse, PullResponseSchema } from "../../../gen/gantry/v1/consumer_pb.js";
import { ReceivedMessageSchema } from "../../../gen/gantry/v1/message_pb.js";
import { PULL_TAGS, RUN_TAGS } from "../../common/model/encoding/pull-responses.js";
import { WireReader } from "../../common/model/encoding/wire.js";
import { invariant } from "../../common/model/errors.js";
import { parseLease, parseMessageId } from "../../common/model/ids.js";
import type { LeasedSlice } from "../../common/model/shard-api.js";
import { decode } from "../../common/rpc/codec.js";

export interface SplitPullResponse {
  /** The handle of the member that the slices are leased to. A response comes from one shard. */
  member: string;
  /** Empty unless the stream has several. */
  topic: string;
  readonly slices: LeasedSlice[];
  /** The other fields, if it has any. */
  rest: PullResponse | undefined;
}

function readRun(reader: WireReader): LeasedSlice {
  const { bytes } = reader;
  const runEnd = reader.varint() + reader.at;
  const run = {
    bytes,
    start: 0,
    end: 0,
    count: 0,
    queue: 0,
    firstOffset: 0,
    storedAtMs: 0,
    epoch: 0,
    firstSerial: 0,
    firstLease: 0,
    attempt: 0,
    priority: 0,
    sentAtMs: 0,
  };
  while (reader.at < runEnd) {
    const tag = reader.varint();
    if (tag === RUN_TAGS.queue) run.queue = reader.varint();
    else if (tag === RUN_TAGS.firstOffset) run.firstOffset = reader.varint();
    else if (tag === RUN_TAGS.count) run.count = reader.varint();
    else if (tag === RUN_TAGS.storedAtMs) run.storedAtMs = reader.varint();
    else if (tag === RUN_TAGS.epoch) run.epoch = reader.varint();
    else if (tag === RUN_TAGS.firstSerial) run.firstSerial = reader.varint();
    else if (tag === RUN_TAGS.firstLease) run.firstLease = reader.varint();
    else if (tag === RUN_TAGS.attempt) run.attempt = reader.varint();
    else if (tag === RUN_TAGS.messages) {
      run.start = reader.delimited();
      run.end = reader.at;
    } else if (tag === RUN_TAGS.priority) run.priority = reader.varint();
    else if (tag === RUN_TAGS.sentAtMs) run.sentAtMs = reader.varint();
    else reader.skip(tag);
  }
  invariant(run.count <= run.end - run.start, "a run has more messages than bytes");
  return run;
}

/** An older broker sends ReceivedMessages in place of runs. Each is also a valid Message, so it becomes a run of one. */
function addReceivedMessage(reader: WireReader, response: SplitPullResponse): void {
  const { bytes, at: start } = reader;
  const message = decode(ReceivedMessageSchema, bytes.subarray(reader.delimited(), reader.at));
  const [id, lease] = [parseMessageId(message.id), parseLease(message.lease)];
  invariant(id && lease, "a delivery has no id or no lease");
  response.member = lease.member;
  response.slices.push({
    bytes,
    start,
    end: reader.at,
    count: 1,
    queue: message.queue,
    firstOffset: Number(message.offset),
    storedAtMs: Number(message.storedAtMs),
    epoch: id.epoch,
    firstSerial: id.serial,
    firstLease: lease.number,
    attempt: message.attempt,
  });
}

export function splitPullResponse(bytes: Buffer): SplitPullResponse {
  const reader = new WireReader(bytes);
  const response: SplitPullResponse = { member: "", topic: "", slices: [], rest: undefined };
  const rest: Buffer[] = [];
  while (reader.at < reader.end) {
    const start = reader.at;
    const tag = reader.varint();
    if (tag === PULL_TAGS.run) response.slices.push(readRun(reader));
    else if (tag === PULL_TAGS.member) response.member = reader.text();
    else if (tag === PULL_TAGS.topic) response.topic = reader.text();
    else if (tag === PULL_TAGS.message) addReceivedMessage(reader, response);
    else {
      reader.skip(tag);
      // The member's handle names the shard too.
      if (tag !== PULL_TAGS.shard) rest.push(bytes.subarray(start, reader.at));
    }
  }
  if (rest.length > 0) response.rest = decode(PullResponseSchema, Buffer.concat(rest));
  return response;
}

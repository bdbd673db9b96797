import { formatMessageId } from "../../common/model/ids.js";

const HEX_BYTES: readonly string[] = Array.from({ length: 256 }, (_, byte) => byte.toString(16).padStart(2, "0"));

/** The previous id: `head` lacks its last four digits, and `longHead` its last two. */
const last = { shard: -1, epoch: -1, firstSerial: -1, head: "", byte: -1, longHead: "" };

/** `formatMessageId` for ids that mostly differ from the one before only at the end. It then costs one concatenation. */
export function messageIdOf(shard: number, epoch: number, serial: number): string {
  const tail = serial & 0xffff;
  if (serial - tail !== last.firstSerial || epoch !== last.epoch || shard !== last.shard) {
    const head = formatMessageId({ shard, epoch, serial }).slice(0, -4);
    Object.assign(last, { shard, epoch, firstSerial: serial - tail, head, byte: -1 });
  }
  if (tail >> 8 !== last.byte) last.longHead = last.head + HEX_BYTES[(last.byte = tail >> 8)]!;
  return last.longHead + HEX_BYTES[tail & 0xff]!;
}

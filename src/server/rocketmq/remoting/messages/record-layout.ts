/**
 * The records that pulls, pops, lookups and check-backs carry. Big-endian:
 *
 *     i32 size, i32 magic, i32 0 for the body's CRC, i32 queue, i32 flag, i64 offset, i64 physical offset, i32 sysFlag,
 *     i64 born time, born host, i64 store time, store host, i32 reconsume times, i64 0,
 *     i32 length + body, i8 length + topic, i16 length + properties
 */
import { setInt64 } from "../wire/output-buffer.js";

export const MAGIC = 0xdaa320a7;
/** Where a record's first fields are. The later ones follow a host, whose size varies. */
export const AT = {
  magic: 4,
  crc: 8,
  queue: 12,
  flag: 16,
  offset: 20,
  physicalOffset: 28,
  sysFlag: 36,
  bornTime: 40,
  bornHost: 48,
} as const;
/** Java reads both lengths as signed. */
export const TOPIC_BYTES_MAX = 127;
export const PROPERTY_BYTES_MAX = 32_767;

/** A record shows `queueOffset`. Its physical offset has the real queue and offset. */
export function setOffsets(words: DataView, record: number, queueOffset: number, queue: number, offset: number): void {
  setInt64(words, record + AT.offset, queueOffset, 0);
  setInt64(words, record + AT.physicalOffset, offset, queue * 0x10000);
}

import type { StoreChange } from "./store.js";

/** A change's writes as they are stored and sent. */
export interface WireWrites {
  puts: { key: string; value: Uint8Array }[];
  deletes: string[];
}

export function toWireWrites(writes: Iterable<readonly [string, Uint8Array | undefined]>): WireWrites {
  const wire: WireWrites = { puts: [], deletes: [] };
  for (const [key, value] of writes) {
    if (value) wire.puts.push({ key, value });
    else wire.deletes.push(key);
  }
  return wire;
}

export function entryBytes({ key, value }: { key: string; value: Uint8Array }): number {
  return key.length + value.length;
}

export function wireBytes({ puts, deletes }: WireWrites): number {
  let bytes = 0;
  for (const put of puts) bytes += entryBytes(put);
  for (const key of deletes) bytes += key.length;
  return bytes;
}

export function fromWireWrites({ puts, deletes }: WireWrites): StoreChange["writes"] {
  const writes = new Map<string, Uint8Array | undefined>(deletes.map((key: string) => [key, undefined]));
  for (const { key, value } of puts) writes.set(key, value);
  return writes;
}

export const NUMBER_BYTES = 8;
/** Sums of two stay exact. */
const NUMBER_MAX = 2 ** 52;

/** Each as a little-endian u64. */
function encodeNumbers(numbers: readonly number[]): Buffer {
  const bytes = Buffer.alloc(numbers.length * NUMBER_BYTES);
  for (const [index, value] of numbers.entries()) bytes.writeBigUInt64LE(BigInt(value), index * NUMBER_BYTES);
  return bytes;
}

export function encodeFields<Name extends string>(names: readonly Name[], fields: Record<Name, number>): Buffer {
  return encodeNumbers(names.map((name: Name): number => fields[name]));
}

/** Undefined if `bytes` ends too soon, or holds a number too large to count with. */
export function decodeFields<Name extends string>(
  names: readonly Name[],
  bytes: Buffer | undefined,
  offset: number = 0,
): Record<Name, number> | undefined {
  if (!bytes || offset + names.length * NUMBER_BYTES > bytes.length) return undefined;
  const fields = {} as Record<Name, number>;
  for (const [index, name] of names.entries()) {
    fields[name] = Number(bytes.readBigUInt64LE(offset + index * NUMBER_BYTES));
    if (fields[name] > NUMBER_MAX) return undefined;
  }
  return fields;
}

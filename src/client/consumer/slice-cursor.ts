import { WireReader } from "../../common/model/encoding/wire.js";
import type { LeasedSlice } from "../../common/model/shard-api.js";
import { readOrderKey, type RunPosition } from "../messages/message-decoder.js";

const reader = new WireReader(Buffer.alloc(0));

/** Finds messages by their lease numbers, in slices whose leases are consecutive. It is fastest in order. */
export class SliceCursor implements RunPosition {
  /** The message that `seek` last found: its slice, its index in that, and where it lies in the slice's bytes. */
  slice: LeasedSlice;
  index: number = -1;
  start: number = 0;
  end: number;
  orderKey: string | undefined = undefined;
  private sliceIndex: number = 0;
  /** Where each message's length lies. Made only if the messages are looked at out of order. */
  private positions: Uint32Array | undefined = undefined;

  constructor(
    readonly shard: number,
    private readonly slices: readonly LeasedSlice[],
  ) {
    this.slice = slices[0]!;
    this.end = this.slice.start;
  }

  seek(lease: number): this {
    if (lease < this.slice.firstLease || lease >= this.slice.firstLease + this.slice.count) this.enterSliceOf(lease);
    const { slice } = this;
    const index = lease - slice.firstLease;
    if (index === this.index) return this;
    const at =
      index === this.index + 1
        ? this.end
        : (this.positions ??= this.findPositions())[lease - this.slices[0]!.firstLease]!;
    reader.reset(slice.bytes, at, slice.end);
    this.start = reader.delimited();
    this.end = reader.at;
    this.index = index;
    this.orderKey = undefined;
    return this;
  }

  /** Empty if the message has none. */
  readOrderKey(): string {
    return (this.orderKey ??= readOrderKey(this.slice.bytes, this.start, this.end));
  }

  private enterSliceOf(lease: number): void {
    let { slice } = this;
    while (lease < slice.firstLease) slice = this.slices[--this.sliceIndex]!;
    while (lease >= slice.firstLease + slice.count) slice = this.slices[++this.sliceIndex]!;
    this.slice = slice;
    this.index = -1;
    this.end = slice.start;
  }

  private findPositions(): Uint32Array {
    const positions = new Uint32Array(this.slices.reduce((sum, { count }) => sum + count, 0));
    let found = 0;
    for (const { bytes, start, end, count } of this.slices) {
      reader.reset(bytes, start, end);
      for (let index = 0; index < count; index++) {
        positions[found++] = reader.at;
        reader.delimited();
      }
    }
    return positions;
  }
}

import { asBuffer, WireReader, writeVarint } from "../../../common/model/encoding/wire.js";

const VARINT_BYTES_MAX = 8;

/**
 * Passed ranges of many queues, each as varints of queue, start and length. Most progress is nothing else, and a
 * protobuf message for each of 10,000 queues would cost more than delivering their messages.
 */
export class PassedRanges {
  private readonly numbers: number[] = [];

  get isEmpty(): boolean {
    return this.numbers.length === 0;
  }

  add(queue: number, start: number, end: number): void {
    const { numbers } = this;
    const last = numbers.length - 3;
    if (last >= 0 && numbers[last] === queue && numbers[last + 1]! + numbers[last + 2]! === start) {
      numbers[last + 2] = end - numbers[last + 1]!;
    } else numbers.push(queue, start, end - start);
  }

  /** Encodes the ranges, and leaves none. */
  take(): Buffer {
    const target = Buffer.allocUnsafe(this.numbers.length * VARINT_BYTES_MAX);
    let at = 0;
    for (const number of this.numbers) at = writeVarint(target, at, number);
    this.numbers.length = 0;
    return target.subarray(0, at);
  }
}

export function forEachPassed(encoded: Uint8Array, visit: (queue: number, start: number, end: number) => void): void {
  for (const reader = new WireReader(asBuffer(encoded)); reader.at < reader.end;) {
    const queue = reader.varint();
    const start = reader.varint();
    visit(queue, start, start + reader.varint());
  }
}

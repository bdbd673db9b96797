import { expect, test } from "vitest";
import { SettleRequestSchema, SettleResponseSchema } from "../../../../gen/gantry/v1/consumer_pb.js";
import { encodeAck, encodeDone, readAcks, readDone } from "../../../../src/common/model/encoding/settle-frames.js";
import { decode, encode } from "../../../../src/common/rpc/codec.js";
import { seededRandom } from "../../../support/simulated-disk.js";

const random = seededRandom(1);
const below = (limit: number) => Math.floor(random() * limit);
const someNumber = (bits: number) => 1 + below(2 ** below(bits));
const someRanges = () =>
  Array.from({ length: below(8) }, () => ({ first: `1-abcdef0123456789:${someNumber(48)}`, count: someNumber(32) }));

function attempt<Result>(read: () => Result): Result | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

test("acknowledgements and their results are the generated code's bytes", () => {
  for (let round = 0; round < 300; round++) {
    const [id, ranges] = [someNumber(52), someRanges()];
    const request = encode(SettleRequestSchema, {
      settlements: [{ id: BigInt(id), action: { case: "ack", value: { ranges } } }],
    });
    expect(encodeAck(id, ranges).equals(request)).toBe(true);
    expect(readAcks(request)).toEqual(decode(SettleRequestSchema, request).settlements);
    expect(encodeDone(id).equals(encode(SettleResponseSchema, { results: [{ id: BigInt(id) }] }))).toBe(true);
    expect(readDone(Buffer.concat([encodeDone(id), encodeDone(7)]))).toEqual([id, 7]);
  }
});

test("other frames are declined, or read as the generated code reads them", () => {
  expect(readDone(encode(SettleResponseSchema, { results: [{ id: 1n, staleOmitted: 1 }] }))).toBeUndefined();
  expect(readDone(encodeDone(2 ** 60))).toBeUndefined();
  for (let round = 0; round < 2000; round++) {
    const request = Buffer.concat([encodeAck(someNumber(20), someRanges()), encodeAck(someNumber(20), someRanges())]);
    request[below(request.length)] = below(128);
    const read = attempt(() => readAcks(request));
    if (read) expect(read).toEqual(decode(SettleRequestSchema, request).settlements);
  }
});

import { BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import fc from "fast-check";
import { expect, it } from "vitest";
import { encodeFields } from "../../../../src/common/model/encoding/encode-fields.js";

it("writes the bytes that the library writes", () => {
  const text = fc.string({ unit: "grapheme", maxLength: 200, size: "max" });
  const value = fc.oneof(text, fc.uint8Array({ maxLength: 300, size: "max" }), fc.maxSafeNat(), fc.constant(undefined));
  const property = fc.property(fc.array(fc.tuple(fc.integer({ min: 1, max: 3000 }), value)), (fields) => {
    const writer = new BinaryWriter();
    for (const [number, one] of fields) {
      if (typeof one === "number") writer.tag(number, WireType.Varint).uint64(BigInt(one));
      else if (typeof one === "string") writer.tag(number, WireType.LengthDelimited).string(one);
      else if (one) writer.tag(number, WireType.LengthDelimited).bytes(one);
    }
    expect(encodeFields(fields).equals(writer.finish())).toBe(true);
  });
  fc.assert(property, { seed: 1 });
});

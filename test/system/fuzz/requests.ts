// Requests made from descriptors. Most fields are plausible, so that the odd one gets past the first checks.
import { create, type DescField, type DescMessage, ScalarType, toBinary } from "@bufbuild/protobuf";
import { type Dice, mutate } from "./fuzz.js";

const TEXTS = [
  "",
  " ",
  "*",
  ".",
  "../x",
  "a\0b",
  "\r\n",
  "💥",
  "__proto__",
  "constructor",
  "%s",
  "-1",
  "a".repeat(127),
];
const LONG_TEXTS = ["a".repeat(128), "é".repeat(256), "(".repeat(5000), "\0".repeat(255), "f".repeat(70_000)];
const WIDE = [0n, 1n, 2n ** 31n, 2n ** 32n, 2n ** 48n, 2n ** 53n - 1n, 2n ** 53n, 2n ** 63n - 1n, 253402300799999n];
const NARROW = [0, 1, 255, 1000, 10_000, 65_535, 65_536, 2 ** 31 - 1];
const REALS = [NaN, Infinity, -Infinity, -1, 0.5, 2 ** 32, 2 ** 53, 1e300];

export class Requests {
  /** Values that mean something to the server, by the name of their field. */
  private readonly known = new Map<string, unknown[]>();
  private oddness = 1;

  constructor(
    private readonly dice: Dice,
    known: Record<string, unknown[]>,
  ) {
    for (const [name, values] of Object.entries(known)) this.known.set(name, [...values]);
  }

  /** Keeps the ids, leases and tokens of a response for later requests. */
  learn(value: unknown, name = ""): void {
    if (typeof value === "string" && value && /(^id|Id|lease|Handle|Token)$/.test(name)) {
      const key = name.replace("nextPageToken", "pageToken");
      for (const field of key === "id" ? [key, "transactionId"] : [key])
        this.known.set(field, [...(this.known.get(field) ?? []).slice(-7), value]);
    } else if (value && typeof value === "object" && !(value instanceof Uint8Array)) {
      for (const [key, inner] of Object.entries(value).slice(0, 30)) this.learn(inner, key);
    }
  }

  next(schema: DescMessage): Buffer {
    const { dice } = this;
    this.oddness = dice.pick([3, 8, 8, 20, 1000]);
    const bytes = Buffer.from(toBinary(schema, create(schema, this.message(schema, 0))));
    const way = dice.below(20);
    if (way === 0) return dice.bytes(dice.below(40));
    if (way === 1) return Buffer.concat([bytes, this.next(schema)]);
    return way < 5 && bytes.length > 0 ? mutate(dice, bytes) : bytes;
  }

  private get odd(): boolean {
    return this.dice.below(this.oddness) === 0;
  }

  private meaningful(field: DescField): unknown[] | undefined {
    const { localName, parent } = field;
    const names = [`${parent.name}.${localName}`, localName, localName.replace(/s$/, "")];
    return names.map((name) => this.known.get(name)).find(Boolean);
  }

  private message(schema: DescMessage, depth: number): Record<string, unknown> {
    const { dice } = this;
    const init: Record<string, unknown> = {};
    for (const member of depth > 5 ? [] : schema.members) {
      if (member.kind === "oneof") {
        const field = dice.pick(member.fields);
        if (!this.odd) init[member.localName] = { case: field.localName, value: this.item(field, depth) };
        continue;
      }
      const likely = this.meaningful(member) ?? (member.message && dice.below(3) > 0);
      if (likely ? this.odd : dice.below(3) > 0) continue;
      const count = this.odd ? dice.pick([0, 3, depth === 0 && !member.message ? 1100 : 9]) : 1;
      const several = <Item>(make: () => Item) => Array.from({ length: count }, make);
      if (member.fieldKind === "list") init[member.localName] = several(() => this.item(member, depth));
      else if (member.fieldKind !== "map") init[member.localName] = this.item(member, depth);
      else {
        const entries = several(() => [this.scalar(member.mapKey), this.item(member, depth)]);
        init[member.localName] = Object.fromEntries(entries.slice(0, 9));
      }
    }
    return init;
  }

  private item(field: DescField, depth: number): unknown {
    const { dice } = this;
    if (field.message) return this.message(field.message, depth + 1);
    if (field.enum) return this.odd ? dice.pick([-1, 99, 2 ** 31 - 1]) : dice.pick(field.enum.values).number;
    // A node might dial it.
    if (/address/i.test(field.name) && field.scalar === ScalarType.STRING) return "";
    const fresh = this.scalar(field.scalar!);
    const fitting = this.meaningful(field)?.filter((value) => typeof value === typeof fresh);
    return fitting?.length && !this.odd ? dice.pick(fitting) : fresh;
  }

  private scalar(type: ScalarType): unknown {
    const { dice, odd } = this;
    const small = dice.below(4);
    switch (type) {
      case ScalarType.STRING:
        return odd ? dice.pick(dice.below(20) === 0 ? LONG_TEXTS : TEXTS) : `t${small}`;
      case ScalarType.BYTES:
        return odd ? Buffer.alloc(dice.pick([0, 1, 17, 5000]), dice.below(256)) : dice.bytes(16);
      case ScalarType.BOOL:
        return small > 1;
      case ScalarType.DOUBLE:
        return odd ? dice.pick(REALS) : small;
      case ScalarType.FLOAT:
        return odd ? dice.pick(REALS.slice(0, -1)) : small;
      case ScalarType.UINT64:
      case ScalarType.FIXED64:
        return odd ? dice.pick([...WIDE, 2n ** 64n - 1n]) : BigInt(small * dice.pick([1, 1000]));
      case ScalarType.INT64:
      case ScalarType.SINT64:
      case ScalarType.SFIXED64:
        return odd ? dice.pick([...WIDE, -1n, -(2n ** 63n)]) : BigInt(small * 10);
      case ScalarType.UINT32:
      case ScalarType.FIXED32:
        return odd ? dice.pick([...NARROW, 2 ** 32 - 1]) : small;
      default:
        return odd ? dice.pick([...NARROW, -1, -(2 ** 31)]) : small;
    }
  }
}

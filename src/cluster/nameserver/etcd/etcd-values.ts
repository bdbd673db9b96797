import { fromBinary, type MessageInitShape } from "@bufbuild/protobuf";
import type { KeyValue } from "../../../../gen/etcd/etcd_pb.js";
import { type EtcdValue, EtcdValueSchema } from "../../../../gen/gantry/store/v1/etcd_pb.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { FORMAT_VERSION } from "../../../common/model/cluster/format-version.js";
import { encode } from "../../../common/rpc/codec.js";

type Content = EtcdValue["content"];
type Contents = { [One in Content as NonNullable<One["case"]>]: One["value"] };

/** A release that does not know `format` refuses the value, and with it the store. */
export function encodeValue(
  content: MessageInitShape<typeof EtcdValueSchema>["content"] & {},
  format: number = 1,
): Buffer {
  return encode(EtcdValueSchema, { format, content });
}

export function decodeValue<Case extends keyof Contents>({ key, value }: KeyValue, kind: Case): Contents[Case] {
  let stored: EtcdValue | undefined;
  try {
    stored = fromBinary(EtcdValueSchema, value);
  } catch {
    // Refused below, like a value of another kind.
  }
  if (stored && stored.format > FORMAT_VERSION) {
    const reason = `The etcd key ${quote(key)} has format ${stored.format}, and this release reads format ${FORMAT_VERSION}.`;
    throw new GantryError("FORMAT_UNSUPPORTED", reason, { hint: "Run the release that wrote it, or a later one." });
  }
  if (stored?.content.case === kind) return stored.content.value as Contents[Case];
  throw new GantryError("DATA_DAMAGED", `The etcd key ${quote(key)} holds something that Gantry did not write.`, {
    hint: "Give the cluster a prefix of its own with --etcd-prefix, or delete that key.",
  });
}

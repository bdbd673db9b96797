import { type DescField, ScalarType } from "@bufbuild/protobuf";
import { expect, it } from "vitest";
import {
  file_apache_rocketmq_v2_messaging as ours,
  MessagingService,
} from "../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { type Loose, OFFICIAL, SERVICE } from "./raw-client.js";

const theirs = (typeName: string): Loose => (OFFICIAL[typeName] as Loose).type;
const lastPart = (name: string) => name.split(".").at(-1);

function typeOf(field: DescField) {
  if (field.fieldKind === "map") return `map<${ScalarType[field.mapKey]}, ${ScalarType[field.scalar!]}>`;
  return (field.message ?? field.enum)?.name ?? ScalarType[field.scalar!];
}

function officialTypeOf(message: Loose, field: Loose): string | undefined {
  const entry = message.nestedType.find(({ name }: Loose) => name === lastPart(field.typeName));
  if (entry?.options?.mapEntry)
    return `map<${entry.field.map((part: Loose) => officialTypeOf(entry, part)).join(", ")}>`;
  return field.typeName ? lastPart(field.typeName) : field.type.replace("TYPE_", "");
}

it("gives every field the official name, number, type and cardinality", () => {
  for (const message of ours.messages) {
    const official = theirs(message.typeName);
    for (const field of message.fields) {
      const match = official.field.find(({ number }: Loose) => number === field.number);
      const repeated = field.fieldKind === "list" || field.fieldKind === "map";
      expect([field.jsonName, typeOf(field), repeated], `${message.name}.${field.name}`).toEqual([
        match.name,
        officialTypeOf(official, match),
        match.label === "LABEL_REPEATED",
      ]);
    }
  }
  expect(ours.messages.length).toBeGreaterThan(50);
});

it("gives every enum value the official number", () => {
  for (const { typeName, values } of ours.enums) {
    const pairs = (list: { name: string; number: number }[]) => list.map(({ name, number }) => [name, number]);
    expect(pairs(theirs(typeName).value)).toEqual(expect.arrayContaining(pairs(values)));
  }
  expect(ours.enums.length).toBeGreaterThan(5);
});

it("declares every official call, in its official shape", () => {
  const official = Object.values(SERVICE).map(({ path, requestStream, responseStream, ...types }: Loose) =>
    [path, requestStream, responseStream, types.requestType.type.name, types.responseType.type.name].join(),
  );
  const declared = MessagingService.methods.map(({ parent, name, proto, input, output }) =>
    [`/${parent.typeName}/${name}`, proto.clientStreaming, proto.serverStreaming, input.name, output.name].join(),
  );
  expect(declared.sort()).toEqual(official.sort());
});

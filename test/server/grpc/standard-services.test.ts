import { once } from "node:events";
import { create, createFileRegistry, fromBinary } from "@bufbuild/protobuf";
import { BinaryReader, BinaryWriter, WireType } from "@bufbuild/protobuf/wire";
import { FileDescriptorProtoSchema } from "@bufbuild/protobuf/wkt";
import { describe, expect, it } from "vitest";
import { HealthCheckResponse_ServingStatus as ServingStatus } from "../../../gen/grpc/health/v1/health_pb.js";
import { start } from "./harness.js";

/** The values of one length-delimited field. */
function fields(bytes: Uint8Array, number: number) {
  const values: Uint8Array[] = [];
  for (const reader = new BinaryReader(bytes); reader.pos < reader.len;) {
    const [field, wireType] = reader.tag();
    if (field === number) values.push(reader.bytes());
    else reader.skip(wireType);
  }
  return values;
}

async function reflect(grpc, version: string, field: number, text: string) {
  const same = (bytes) => bytes;
  const call = grpc.makeBidiStreamRequest(
    `/grpc.reflection.${version}.ServerReflection/ServerReflectionInfo`,
    same,
    same,
  );
  call.end(Buffer.from(new BinaryWriter().tag(field, WireType.LengthDelimited).string(text).finish()));
  const [[response]] = await Promise.all([once(call, "data"), once(call, "status")]);
  return response;
}

const [FILE_CONTAINING_SYMBOL, LIST_SERVICES] = [4, 7];

describe.each(["v1", "v1alpha"])("reflection %s", (version) => {
  it("lists the services", async () => {
    const [list] = fields(await reflect((await start()).grpc, version, LIST_SERVICES, "*"), 6);
    const names = fields(list, 1).map((service) => Buffer.from(fields(service, 1)[0]).toString());
    const own = ["Access", "Admin", "Consumer", "NameServer", "Producer"].map((name) => `gantry.v1.${name}`);
    const reflection = ["v1", "v1alpha"].map((one) => `grpc.reflection.${one}.ServerReflection`);
    expect(names.sort()).toEqual([...own, "grpc.health.v1.Health", ...reflection]);
  });

  it("finds its own service, and an enum's value", async () => {
    const { grpc } = await start();
    const fileOf = async (symbol: string) => {
      const response = await reflect(grpc, version, FILE_CONTAINING_SYMBOL, symbol);
      expect(Buffer.from(fields(fields(response, 2)[0], FILE_CONTAINING_SYMBOL)[0]).toString()).toBe(symbol);
      return fromBinary(FileDescriptorProtoSchema, fields(fields(response, 4)[0], 1)[0]);
    };
    expect((await fileOf(`grpc.reflection.${version}.ServerReflection`)).service[0]!.name).toBe("ServerReflection");
    expect((await fileOf("gantry.v1.EDGE_LATEST")).name).toBe("gantry/v1/message.proto");
    expect((await fileOf("grpc.health.v1.HealthCheckResponse.SERVING")).package).toBe("grpc.health.v1");
  });

  it("describes a service completely enough to call it", async () => {
    const [answer] = fields(
      await reflect((await start()).grpc, version, FILE_CONTAINING_SYMBOL, "gantry.v1.Producer"),
      4,
    );
    const files = fields(answer, 1).map((bytes) => fromBinary(FileDescriptorProtoSchema, bytes));
    const registry = createFileRegistry(files[0], (name) => files.find((file) => file.name === name));
    expect(registry.getService("gantry.v1.Producer")?.method.sendStream.methodKind).toBe("bidi_streaming");
    const message = registry.getMessage("gantry.v1.Message")!;
    expect(create(message)).toMatchObject({ properties: {}, orderKey: "" });
    expect(message.field.queue.proto.proto3Optional).toBe(true);
  });
});

describe("health", () => {
  it("is known for the server and for each service", async () => {
    const { health } = await start();
    for (const service of ["", "gantry.v1.Producer"])
      expect((await health.check({ service })).status).toBe(ServingStatus.SERVING);
    await expect(health.check({ service: "other" })).rejects.toMatchObject({ status: "NOT_FOUND" });
    expect((await health.watch({ service: "other" }).next()).status).toBe(ServingStatus.SERVICE_UNKNOWN);
  });
});

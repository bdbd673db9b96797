import type { DescFile } from "@bufbuild/protobuf";
import { FileDescriptorProtoSchema } from "@bufbuild/protobuf/wkt";
import type { Server } from "@grpc/grpc-js";
import { ReflectionService } from "@grpc/reflection";
import { encode } from "./codec.js";
import type { ServiceImplementation } from "./service.js";

/** Lets tools such as grpcurl list and call the services without their .proto files. */
export function addReflection(server: Server, services: readonly ServiceImplementation[]): void {
  const listed = services.filter(({ unlisted }: ServiceImplementation): boolean => !unlisted);
  const files = new Set(listed.map(({ service }: ServiceImplementation): DescFile => service.file));
  for (const file of files) for (const dependency of file.dependencies) files.add(dependency);
  const fileDescriptorProtos = [...files].map((file: DescFile): Buffer =>
    encode(FileDescriptorProtoSchema, file.proto),
  );
  // Of a package definition, the library reads only these descriptors.
  const definition = { files: { fileDescriptorProtos } } as unknown as ConstructorParameters<
    typeof ReflectionService
  >[0];
  new ReflectionService(definition).addToServer(server);
}

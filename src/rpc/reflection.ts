import { createRequire } from "node:module";
import type { DescFile } from "@bufbuild/protobuf";
import { FileDescriptorProtoSchema } from "@bufbuild/protobuf/wkt";
import type { handleBidiStreamingCall, MethodDefinition, Server, ServiceDefinition } from "@grpc/grpc-js";
import type * as library from "@grpc/reflection";
import { encode } from "./codec.js";
import type { ServiceImplementation } from "./service.js";

const PATHS = ["v1", "v1alpha"].map((version) => `/grpc.reflection.${version}.ServerReflection/ServerReflectionInfo`);

type Handler = handleBidiStreamingCall<unknown, unknown>;
type Method = MethodDefinition<unknown, unknown> & { readonly handler: Handler };

/** The library's methods, by path. */
function loadMethods(services: readonly ServiceImplementation[]): Map<string, Method> {
  const { ReflectionService } = createRequire(import.meta.url)("@grpc/reflection") as typeof library;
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
  const methods = new Map<string, Method>();
  new ReflectionService(definition).addToServer({
    addService(service: ServiceDefinition, handlers: Record<string, unknown>): void {
      for (const [name, method] of Object.entries(service)) {
        methods.set(method.path, { ...method, handler: handlers[name] as Handler });
      }
    },
  });
  return methods;
}

/**
 * Lets tools such as grpcurl list and call the services without their .proto files. Setting the library up would take a
 * fifth of a server's start, so that waits for the first call.
 */
export function addReflection(server: Server, services: readonly ServiceImplementation[]): void {
  let methods: Map<string, Method> | undefined;
  for (const path of PATHS) {
    const method = (): Method => (methods ??= loadMethods(services)).get(path)!;
    const handler: Handler = (call): void => method().handler(call);
    const serialize = (response: unknown): Buffer => method().responseSerialize(response);
    const deserialize = (request: Buffer): unknown => method().requestDeserialize(request);
    server.register(path, handler, serialize, deserialize, "bidi");
  }
}

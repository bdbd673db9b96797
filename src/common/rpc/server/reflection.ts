/** gRPC server reflection, on top of the grpc-js library. */
import { createRequire } from "node:module";
import type { DescFile } from "@bufbuild/protobuf";
import { nestedTypes } from "@bufbuild/protobuf/reflect";
import { FileDescriptorProtoSchema } from "@bufbuild/protobuf/wkt";
import type { handleBidiStreamingCall, MethodDefinition, Server, ServiceDefinition } from "@grpc/grpc-js";
import type * as library from "@grpc/reflection";
import { encode } from "../codec.js";
import type { ServiceImplementation } from "./service.js";

const PATHS = ["v1", "v1alpha"].map((version) => `/grpc.reflection.${version}.ServerReflection/ServerReflectionInfo`);

type Handler = handleBidiStreamingCall<unknown, unknown>;
type Method = MethodDefinition<unknown, unknown> & { readonly handler: Handler };
type LoadedMethod = Method & { readonly requestType: { readonly fileDescriptorProtos: Buffer[] } };
type SymbolRequest = { fileContainingSymbol?: string };

/** The library's methods, by path, when it serves these encoded file descriptors. */
function methodsServing(fileDescriptorProtos: Buffer[]): Map<string, LoadedMethod> {
  const { ReflectionService } = createRequire(import.meta.url)("@grpc/reflection") as typeof library;
  // Of a package definition, the library reads only these descriptors.
  const definition = { files: { fileDescriptorProtos } } as unknown as ConstructorParameters<
    typeof ReflectionService
  >[0];
  const methods = new Map<string, LoadedMethod>();
  new ReflectionService(definition).addToServer({
    addService(service: ServiceDefinition, handlers: Record<string, unknown>): void {
      for (const [name, method] of Object.entries(service)) {
        methods.set(method.path, { ...method, handler: handlers[name] } as LoadedMethod);
      }
    },
  });
  return methods;
}

/** In protobuf, an enum's value is named as the enum's sibling. The library knows it only as the enum's child. */
function enumValueNames(files: Iterable<DescFile>): Map<string, string> {
  const names = new Map<string, string>();
  for (const type of [...files].flatMap((file) => [...nestedTypes(file)])) {
    if (type.kind !== "enum") continue;
    const scope = type.typeName.slice(0, -type.name.length);
    for (const { name } of type.values) names.set(scope + name, `${type.typeName}.${name}`);
  }
  return names;
}

/** The same method, for which the symbols that are keys of `aliases` stand for their values. */
function withAliases(method: Method, aliases: ReadonlyMap<string, string>): Method {
  const originals = new WeakMap<object, SymbolRequest>();
  return {
    ...method,
    requestDeserialize(bytes: Buffer): unknown {
      const request = method.requestDeserialize(bytes) as SymbolRequest;
      const fileContainingSymbol = aliases.get(request.fileContainingSymbol ?? "");
      if (fileContainingSymbol === undefined) return request;
      const renamed = { ...request, fileContainingSymbol };
      originals.set(renamed, request);
      return renamed;
    },
    responseSerialize(response: unknown): Buffer {
      const answer = response as { originalRequest: object };
      const originalRequest = originals.get(answer.originalRequest) ?? answer.originalRequest;
      return method.responseSerialize({ ...answer, originalRequest });
    },
  };
}

/**
 * The library drops custom options, and sends only the files whose types a file uses. A client cannot resolve an import
 * that is not sent, so the import of a file that defines options is left out.
 */
function typeImports({ dependencies }: DescFile): DescFile[] {
  return dependencies.filter(({ extensions }: DescFile): boolean => extensions.length === 0);
}

function loadMethods(services: readonly ServiceImplementation[]): Map<string, Method> {
  const listed = services.filter(({ unlisted }: ServiceImplementation): boolean => !unlisted);
  const files = new Set(listed.map(({ service }: ServiceImplementation): DescFile => service.file));
  for (const file of files) for (const dependency of typeImports(file)) files.add(dependency);
  const ours = [...files].map((file: DescFile): Buffer =>
    encode(FileDescriptorProtoSchema, { ...file.proto, dependency: typeImports(file).map(({ proto }) => proto.name) }),
  );
  // The library gives out the descriptors of its own services only once it is set up.
  const its = [...methodsServing([]).values()].flatMap(({ requestType }) => requestType.fileDescriptorProtos);
  const aliases = enumValueNames(files);
  return new Map([...methodsServing([...ours, ...its])].map(([path, method]) => [path, withAliases(method, aliases)]));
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

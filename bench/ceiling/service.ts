import type { MethodDefinition } from "@grpc/grpc-js";

export const WINDOW_BYTES: number = 8 * 1024 * 1024;

export const raw = (bytes: Buffer): Buffer => bytes;
const CODEC = { requestSerialize: raw, requestDeserialize: raw, responseSerialize: raw, responseDeserialize: raw };

export const CEILING_SERVICE: Record<"append" | "read", MethodDefinition<Buffer, Buffer>> = {
  append: { path: "/Ceiling/Append", requestStream: true, responseStream: true, ...CODEC },
  read: { path: "/Ceiling/Read", requestStream: false, responseStream: true, ...CODEC },
};

/**
 * Reads the one message of a call, within the port's limits. connect-es would decode it whole before any limit on items
 * could apply, and a send is stored as the bytes that arrived, so the handlers get it from here.
 */
import type { IncomingMessage } from "node:http";
import type { DescMessage, DescMethod } from "@bufbuild/protobuf";
import { compressedFlag } from "@connectrpc/connect/protocol";
import * as connect from "@connectrpc/connect/protocol-connect";
import * as grpcWeb from "@connectrpc/connect/protocol-grpc-web";
import { atLimit, tooLarge } from "../../../common/model/at-limit.js";
import { malformed } from "../../../common/model/encoding/wire.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { Decompressor } from "../../../common/rpc/server/limits/decompression.js";
import { jsonToBinary } from "./json-codec.js";

/** The largest request, with its bodies in base64. */
const BODY_BYTES_MAX = 6 * 1024 * 1024;
const RECEIVING_BYTES_MAX = 4 * BODY_BYTES_MAX;
/** A byte of flags, and the length. */
export const ENVELOPE_BYTES = 5;

export const BUSY_HINT = "Try again shortly. Heavy traffic belongs on the gRPC port.";

export interface Format {
  readonly binary: boolean;
  /** Each message has a prefix. This is so in gRPC-Web, and in Connect's streams. */
  readonly enveloped: boolean;
  /** gRPC-Web's text mode, where both bodies are base64. The grpc-web package reads a stream in no other. */
  readonly base64?: boolean;
  /** The header that names the request's compression. */
  readonly encodingHeader: string;
}

/** A form on another site can send none of these types, and a script there must first ask. */
export function formatOf({ headers }: IncomingMessage, { methodKind, name }: DescMethod): Format {
  const type = headers["content-type"] ?? "";
  const isStream = methodKind !== "unary";
  const own = connect.parseContentType(type);
  if (own?.stream === isStream) {
    const encodingHeader = isStream ? "connect-content-encoding" : "content-encoding";
    return { binary: own.binary, enveloped: isStream, encodingHeader };
  }
  const web = grpcWeb.parseContentType(type);
  if (web) return { binary: web.binary, enveloped: true, base64: web.text, encodingHeader: "grpc-encoding" };
  if (!isStream && /^application\/json\s*;/i.test(type))
    return { binary: false, enveloped: false, encodingHeader: "content-encoding" };
  throw new GantryError("INVALID_ARGUMENT", `${name} does not take the content type ${quote(type)}.`, {
    hint: isStream
      ? "It answers with a stream: call it with a Connect or gRPC-Web client."
      : "For JSON, send Content-Type: application/json. Connect's binary format and gRPC-Web work too.",
  });
}

/** A client may encode its body in parts, and pad each. */
function fromBase64(body: Buffer): Buffer {
  const text = body.toString("latin1");
  const bytes = Buffer.alloc(Math.ceil((text.length * 3) / 4));
  let length = 0;
  for (const [part] of text.matchAll(/[^=]+/g)) length += bytes.write(part, length, "base64");
  return bytes.subarray(0, length);
}

export class RequestReader {
  private readonly decompressor: Decompressor = new Decompressor();
  private heldBytes: number = 0;

  /** The message in protobuf's binary encoding. `authenticated`: the caller may send more than a little. */
  async read(request: IncomingMessage, schema: DescMessage, format: Format, authenticated: boolean): Promise<Buffer> {
    const bytesMax = authenticated ? BODY_BYTES_MAX : LIMITS.unauthenticatedBytes;
    let bytes = 0;
    try {
      this.checkSize(Number(request.headers["content-length"] ?? 0));
      const body = await receive(request, (more: number): void => {
        this.heldBytes += more;
        this.checkSize((bytes += more));
      });
      const message = await this.unpack(request, format.base64 ? fromBase64(body) : body, format, bytesMax);
      // A generated client may be newer than this server. In JSON that was typed by hand, an unknown field is a mistake.
      const isGenerated = format.enveloped || "connect-protocol-version" in request.headers;
      const encoded = format.binary ? message : jsonToBinary(schema, message, isGenerated);
      if (encoded.length <= LIMITS.requestBytes) return encoded;
      throw tooLarge("request", encoded.length, LIMITS.requestBytes, "bytes", "Send less at once.");
    } finally {
      this.heldBytes -= bytes;
    }
  }

  private checkSize(bytes: number): void {
    if (bytes > BODY_BYTES_MAX) throw tooLarge("body", bytes, BODY_BYTES_MAX, "bytes", "Send less at once.");
    if (this.heldBytes > RECEIVING_BYTES_MAX && bytes > LIMITS.unauthenticatedBytes) {
      throw atLimit("HTTP request bytes in flight", RECEIVING_BYTES_MAX, BUSY_HINT);
    }
  }

  private unpack(request: IncomingMessage, body: Buffer, format: Format, bytesMax: number): Buffer | Promise<Buffer> {
    const { socket, headers } = request;
    const encoding = String(headers[format.encodingHeader] ?? "identity").toLowerCase();
    let message = body;
    let isCompressed = encoding !== "identity";
    if (format.enveloped) {
      message = body.subarray(ENVELOPE_BYTES);
      if (body.length < ENVELOPE_BYTES || body[0]! > compressedFlag || body.readUInt32BE(1) !== message.length) {
        throw malformed("they are not one message in an envelope");
      }
      isCompressed = body[0] === compressedFlag;
    }
    if (!isCompressed || message.length === 0) return message;
    if (encoding === "gzip" || encoding === "deflate") {
      return this.decompressor.expand(socket, message, bytesMax, (): boolean => !socket.destroyed);
    }
    throw new GantryError("INVALID_ARGUMENT", `The compression ${quote(encoding)} is not supported.`, {
      hint: "Use gzip, deflate or none.",
    });
  }
}

/** The whole body. `count` is told of each part, and throws to refuse the rest, which is then dropped. */
function receive(request: IncomingMessage, count: (bytes: number) => void): Promise<Buffer> {
  return new Promise((resolve: (body: Buffer) => void, reject: (error: GantryError) => void): void => {
    const chunks: Buffer[] = [];
    const cutShort = (): void => reject(new GantryError("CANCELLED", "The request was cut short."));
    const take = (chunk: Buffer): void => {
      try {
        count(chunk.length);
        chunks.push(chunk);
      } catch (caught) {
        request.off("data", take);
        chunks.length = 0;
        reject(GantryError.from(caught));
      }
    };
    if (request.destroyed) return cutShort();
    request.on("data", take).on("close", cutShort);
    request.on("end", (): void => {
      request.off("close", cutShort);
      resolve(Buffer.concat(chunks.splice(0)));
    });
  });
}

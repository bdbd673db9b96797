/**
 * Converts a GantryError to a gRPC status and back. Our own errors travel in a trailer, with their code. Only a status
 * without that trailer, from grpc-js, TLS or a proxy, is recognized by its wording.
 */
import { fromBinary } from "@bufbuild/protobuf";
import { anyPack, anyUnpack } from "@bufbuild/protobuf/wkt";
import { Metadata, status, type StatusObject } from "@grpc/grpc-js";
import { ErrorSchema } from "../../../gen/gantry/v1/error_pb.js";
import { StatusSchema } from "../../../gen/google/rpc/status_pb.js";
import { errorFromProto, errorToProto } from "../model/encoding/error-proto.js";
import { ERROR_STATUS, GantryError, quote, publicMessage } from "../model/errors.js";
import { encode } from "./codec.js";
import { WORDING } from "./grpc-internals.js";

const DETAILS_KEY = "grpc-status-details-bin";

/** Escaped and in base64, the texts together stay under the 8 KiB of trailers that default clients accept. */
const TEXT_BYTES_MAX = 1000;

function shorten(text: string): string {
  return Buffer.from(text).toString("utf8", 0, TEXT_BYTES_MAX);
}

export function errorToStatus(error: GantryError): StatusObject {
  // A code that a newer broker sent may be passing through.
  const code = Object.hasOwn(ERROR_STATUS, error.code) ? status[ERROR_STATUS[error.code]] : status.UNKNOWN;
  const message = shorten(publicMessage(error));
  const detail = { ...errorToProto(error), reason: shorten(error.reason), hint: shorten(error.hint) };
  const metadata = new Metadata();
  metadata.set(DETAILS_KEY, encode(StatusSchema, { code, message, details: [anyPack(ErrorSchema, detail)] }));
  return { code, details: message, metadata };
}

function carriedError(metadata: Metadata | undefined): GantryError | undefined {
  const bytes = metadata?.get(DETAILS_KEY)[0];
  if (!Buffer.isBuffer(bytes)) return undefined;
  try {
    for (const detail of fromBinary(StatusSchema, bytes).details) {
      const error = anyUnpack(detail, ErrorSchema);
      if (error) return errorFromProto(error);
    }
  } catch {
    // Something other than Gantry wrote the trailer, and its status code says enough.
  }
  return undefined;
}

/** How OpenSSL and Node word a failed handshake, what that means, and the next step. */
const TLS_FAILURES: readonly (readonly [RegExp, string, string])[] = [
  [
    /wrong version number|packet length too long/,
    "it does not speak TLS",
    "Connect without TLS, or give it --tls-cert.",
  ],
  [
    /alert .*(certificate|unknown ca)/,
    "it wants a valid client certificate",
    "Give one with --tls-cert and --tls-key.",
  ],
  [/ALTNAME_INVALID/, "its certificate is for another name", "Dial a name that it has, or give --tls-server-name."],
  [/certificate (has expired|is not yet valid)/, "its certificate is out of date", "Renew it, and check the clocks."],
  [
    /self.signed|unable to (verify|get)|certificate signature/,
    "its certificate is not trusted",
    "Give its authority with --tls-ca.",
  ],
];

function unreachable(address: string, details: string): GantryError {
  const [, problem, advice] = TLS_FAILURES.find(([wording]) => wording.test(details)) ?? [];
  if (problem) {
    const reason = `Cannot reach a Gantry server at ${address} (TLS: ${problem}).`;
    return new GantryError("UNAVAILABLE", reason, { hint: advice, retryable: true, unreachable: "tls" });
  }
  const ifTls = WORDING.hungUp.test(details)
    ? " If it uses TLS, give --tls, and any client certificate that it wants."
    : "";
  const cause = WORDING.unknownHost.test(details) ? "unknown host" : /\bE[A-Z]{4,}\b/.exec(details)?.[0];
  const why = cause === undefined ? "" : ` (${cause === "ECONNREFUSED" ? "connection refused" : cause})`;
  return new GantryError("UNAVAILABLE", `Cannot reach a Gantry server at ${address}${why}.`, {
    hint: `Start one with "gantry serve", or check the address.${ifTls}`,
    retryable: true,
    unreachable: "network",
  });
}

/** The broker's own error if the status carries one; otherwise what happened on the way to `address`. */
export function errorFromStatus({ code, details, metadata }: StatusObject, address: string): GantryError {
  const carried = carriedError(metadata);
  if (carried) return carried;
  if (WORDING.neverLeft.test(details)) return unreachable(address, details);
  if (WORDING.refused.test(details)) {
    return new GantryError("UNAVAILABLE", `The connection to ${address} was closing, and did not take the call.`, {
      hint: "Try again.",
      retryable: true,
    });
  }
  if (WORDING.proxyBodyLimit.test(details)) {
    return new GantryError("LIMIT_EXCEEDED", `A proxy at ${address} refused the call as too large (HTTP 413).`, {
      hint: "Lift its limit on request bodies. For nginx, set client_max_body_size 0.",
    });
  }
  if (code === status.DEADLINE_EXCEEDED) {
    return new GantryError("TIMEOUT", `The server at ${address} did not answer in time.`, {
      hint: "Check that it is running and not overloaded, or allow more time.",
      retryable: true,
      outcomeUnknown: true,
    });
  }
  if (code === status.RESOURCE_EXHAUSTED && WORDING.messageTooLarge.test(details)) {
    return new GantryError("LIMIT_EXCEEDED", `The call to ${address} is too large: ${quote(details)}.`, {
      hint: "Send less at once.",
    });
  }
  if (code === status.UNIMPLEMENTED) {
    return new GantryError("ADDRESS_UNUSABLE", `The server at ${address} does not know this call: ${quote(details)}.`, {
      hint: "If it is an older release of Gantry, upgrade it, or use that release's command or SDK until then. Otherwise check that the address is Gantry's gRPC port.",
    });
  }
  if (code === status.UNAUTHENTICATED || code === status.PERMISSION_DENIED) {
    const name = code === status.UNAUTHENTICATED ? "UNAUTHENTICATED" : "PERMISSION_DENIED";
    return new GantryError(name, `The server at ${address} refused the call: ${quote(details)}.`, {
      hint: "Check the credentials, and any proxy on the way.",
    });
  }
  return new GantryError("UNAVAILABLE", `The connection to ${address} was lost: ${quote(details)}.`, {
    hint: "Check that the server is running, and try again.",
    retryable: true,
    outcomeUnknown: true,
  });
}

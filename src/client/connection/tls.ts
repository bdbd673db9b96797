import { X509Certificate } from "node:crypto";
import { createSecureContext } from "node:tls";
import type { ClientTls } from "../../common/rpc/client/client-tls.js";
import { checkFields, invalid, isRecord, type Rules, text } from "../../common/model/check.js";
import type { TlsOptions } from "../types.js";

const PEM_HINT = 'Give what the file holds, such as readFileSync("ca.pem"), rather than its path.';

function textOf(value: string | Uint8Array | undefined): string | undefined {
  return typeof value === "object" ? new TextDecoder().decode(value) : value?.trimStart();
}

/** No error repeats the value, which may be a key. */
function pem(value: unknown, field: string): void {
  const isText = typeof value === "string" || ArrayBuffer.isView(value);
  if (!isText || !textOf(value as string)!.includes("-----BEGIN "))
    throw invalid(`tls.${field} is not PEM text.`, PEM_HINT);
}

const RULES: Rules<TlsOptions> = { ca: pem, cert: pem, key: pem, serverName: text };

export function checkTls(value: unknown, field: string): void {
  if (typeof value === "boolean") return;
  if (!isRecord(value)) throw invalid(`${field} must be true, false or an object.`, "Write { ca, cert, key }.");
  checkFields<TlsOptions>("the TLS options", value, RULES);
  if ((value.cert === undefined) === (value.key === undefined)) return;
  throw invalid("A client certificate needs both tls.cert and tls.key.", "Give both, or neither.");
}

export function clientTls(options: boolean | TlsOptions = false): ClientTls | undefined {
  if (options === false) return undefined;
  const { ca, cert, key, serverName } = options === true ? ({} as TlsOptions) : options;
  try {
    // OpenSSL would take anything, and then trust nobody.
    if (ca !== undefined) new X509Certificate(textOf(ca)!);
    return { context: createSecureContext({ ca: textOf(ca), cert: textOf(cert), key: textOf(key) }), serverName };
  } catch (caught) {
    throw invalid(
      `The TLS certificates or key cannot be used (${(caught as Error).message}).`,
      "Check that each is what it should be, and that the key is the certificate's and has no passphrase.",
    );
  }
}

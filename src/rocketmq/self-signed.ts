/** Node can read certificates but not make one, and this takes only a few DER values. */
import { generateKeyPairSync, randomBytes, sign, X509Certificate } from "node:crypto";

const TAG = { integer: 0x02, bits: 0x03, oid: 0x06, text: 0x0c, utcTime: 0x17, time: 0x18, list: 0x30, set: 0x31 };
const COMMON_NAME = Buffer.from("550403", "hex");
const ECDSA_WITH_SHA256 = Buffer.from("2a8648ce3d040302", "hex");

function der(tag: number, ...parts: Buffer[]): Buffer {
  const body = Buffer.concat(parts);
  const size = body.length;
  const length = size < 0x80 ? [size] : size < 0x100 ? [0x81, size] : [0x82, size >> 8, size & 0xff];
  return Buffer.concat([Buffer.from([tag, ...length]), body]);
}

/** A new key and a certificate that vouches for nothing, in PEM form. */
export function selfSignedCertificate(): { cert: string; key: string } {
  const { publicKey, privateKey } = generateKeyPairSync("ec", { namedCurve: "P-256" });
  const algorithm = der(TAG.list, der(TAG.oid, ECDSA_WITH_SHA256));
  const commonName = der(TAG.list, der(TAG.oid, COMMON_NAME), der(TAG.text, Buffer.from("Gantry (self-signed)")));
  const name = der(TAG.list, der(TAG.set, commonName));
  const always = der(
    TAG.list,
    der(TAG.utcTime, Buffer.from("000101000000Z")),
    der(TAG.time, Buffer.from("99991231235959Z")),
  );
  const serial = der(TAG.integer, Buffer.from([1]), randomBytes(15));
  const spki = publicKey.export({ type: "spki", format: "der" });
  const signed = der(TAG.list, serial, algorithm, name, always, name, spki);
  const signature = der(TAG.bits, Buffer.from([0]), sign("sha256", signed, privateKey));
  return {
    cert: new X509Certificate(der(TAG.list, signed, algorithm, signature)).toString(),
    key: privateKey.export({ type: "pkcs8", format: "pem" }).toString(),
  };
}

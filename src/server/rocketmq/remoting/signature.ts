/** Each request is signed by itself: HMAC-SHA1 of its fields' values, in the order of their names, and of its body. */
import { createHmac, timingSafeEqual } from "node:crypto";
import { GantryError } from "../../../common/model/errors.js";
import type { AccessRules, Principal } from "../../api/access/access.js";
import type { Command } from "./wire/command.js";

/** Java 4.9.3 and earlier add this field after they have signed. */
const LATE_FIELD = { name: "_UNIQUE_KEY_QUERY", throughVersion: 399 };
/** The Go client does not sign it, and Java does. Gantry has no use for its value. */
const TOKEN_FIELD = "SecurityToken";

function isSignedWith(secret: string, { fields, body }: Command, names: readonly string[]): boolean {
  const values = names.map((name) => fields[name]).join("");
  const expected = createHmac("sha1", secret).update(values).update(body).digest();
  const given = Buffer.from(fields.Signature!, "base64");
  return given.length === expected.length && timingSafeEqual(given, expected);
}

/** Throws UNAUTHENTICATED to refuse. */
export function verifySignature(access: AccessRules, command: Command): Principal {
  const { fields, version } = command;
  if (!fields.AccessKey || !fields.Signature) {
    throw new GantryError(
      "UNAUTHENTICATED",
      "This server needs an access key, and the request is not signed with one.",
      {
        hint: "Give the client an access key and its secret: in Java, with an AclClientRPCHook.",
      },
    );
  }
  const names = Object.keys(fields)
    .filter((name) => name !== "Signature" && (name !== LATE_FIELD.name || version > LATE_FIELD.throughVersion))
    .sort();
  const readings = TOKEN_FIELD in fields ? [names, names.filter((name) => name !== TOKEN_FIELD)] : [names];
  return access.identifyAccessKey(fields.AccessKey, (secret) =>
    readings.some((signed) => isSignedWith(secret, command, signed)),
  );
}

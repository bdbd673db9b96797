import { type AccessRules, ANONYMOUS, type Principal } from "../api/access/access.js";

/** `verifySignature` throws UNAUTHENTICATED to refuse, and is not called on a server without authentication. */
export function authenticate<Call>(
  access: AccessRules,
  verifySignature: (access: AccessRules, call: Call) => Principal,
  call: Call,
): Principal {
  try {
    return access.enforced ? verifySignature(access, call) : ANONYMOUS;
  } catch (caught) {
    // Clients that came from RocketMQ may always have signed, with keys that Gantry never knew.
    if (access.admitsAnonymous) return ANONYMOUS;
    throw caught;
  }
}

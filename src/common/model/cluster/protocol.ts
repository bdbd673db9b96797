import { GantryError } from "../errors.js";
import { FORMAT_VERSION } from "./format-version.js";

export interface ProtocolRange {
  readonly oldest: number;
  readonly newest: number;
}

/** The versions of the protocol between nodes that this release speaks. They are numbered as the stored format is. */
export const PROTOCOL: ProtocolRange = { oldest: 1, newest: FORMAT_VERSION };

function describe({ oldest, newest }: ProtocolRange): string {
  return oldest === newest ? `version ${newest}` : `versions ${oldest} to ${newest}`;
}

/** Run by the node that was dialled. `caller` and `self` name the two, since both will log the refusal. */
export function checkProtocol(theirs: ProtocolRange | undefined, caller: string, self: string): void {
  if (theirs && theirs.oldest <= PROTOCOL.newest && theirs.newest >= PROTOCOL.oldest) return;
  const spoken = theirs ? describe(theirs) : "no known version";
  const older = theirs && theirs.oldest > PROTOCOL.newest ? self : caller;
  throw new GantryError(
    "PROTOCOL_UNSUPPORTED",
    `Of the protocol between nodes, ${caller} speaks ${spoken} and ${self} speaks ${describe(PROTOCOL)}.`,
    { hint: `Upgrade ${older}, one release at a time.` },
  );
}

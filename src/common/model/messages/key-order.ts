import { GantryError, quote } from "../errors.js";
import { type IncomingMessage, MESSAGE_TAGS } from "../encoding/message-scan.js";
import { WireReader } from "../encoding/wire.js";

export function earlierSendFailed(orderKey: string, cause: GantryError): GantryError {
  const reason = `An earlier send with order key ${quote(orderKey)} failed: ${cause.reason}`;
  const hint = "Send that one again first, then this one.";
  return new GantryError("EARLIER_SEND_FAILED", reason, { hint, retryable: cause.retryable, cause });
}

function orderKeyIn({ bytes, orderKeyStart, orderKeyEnd }: IncomingMessage): string {
  return bytes.toString("utf8", orderKeyStart, orderKeyEnd);
}

/** The order key of an encoded message that has failed its checks, if the message can be read that far. */
function orderKeyOfInvalid(bytes: Buffer, start: number, end: number): string {
  let orderKey = "";
  try {
    for (const reader = new WireReader(bytes, start, end); reader.at < end;) {
      const tag = reader.varint();
      if (tag === MESSAGE_TAGS.orderKey) orderKey = bytes.toString("utf8", reader.delimited(), reader.at);
      else reader.skip(tag);
    }
  } catch (caught) {
    if (!(caught instanceof GantryError)) throw caught;
  }
  return orderKey;
}

/** For one pass over a batch: once a message is refused, so are the later ones with its order key. */
export class KeyOrder {
  private refusals: Map<string, GantryError> | undefined;

  /** Why the message must not be stored, if one before it was refused. */
  refusalOf(message: IncomingMessage): GantryError | undefined {
    return this.refusals?.get(orderKeyIn(message));
  }

  refuse(message: IncomingMessage, error: GantryError): GantryError {
    return this.block(orderKeyIn(message), error);
  }

  refuseInvalid(bytes: Buffer, start: number, end: number, error: GantryError): GantryError {
    return this.block(orderKeyOfInvalid(bytes, start, end), error);
  }

  private block(orderKey: string, error: GantryError): GantryError {
    if (orderKey !== "" && !this.refusals?.has(orderKey)) {
      (this.refusals ??= new Map()).set(orderKey, earlierSendFailed(orderKey, error));
    }
    return error;
  }
}

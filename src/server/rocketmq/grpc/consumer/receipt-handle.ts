import { Code } from "../../../../../gen/apache/rocketmq/v2/messaging_pb.js";
import { quote } from "../../../../common/model/errors.js";
import { parseLease } from "../../../../common/model/ids.js";
import { Refusal } from "../status.js";

/** A lease and the kind of consumer that holds it: all that any gateway needs to settle the message. */
export interface ReceiptHandle {
  readonly lease: string;
  readonly isPush: boolean;
}

export function formatHandle({ lease, isPush }: ReceiptHandle): string {
  return `${isPush ? "p" : "s"}${lease}`;
}

export function parseHandle(text: string): ReceiptHandle {
  const lease = text.slice(1);
  if (/^[ps]/.test(text) && parseLease(lease)) return { lease, isPush: text.startsWith("p") };
  throw new Refusal(Code.INVALID_RECEIPT_HANDLE, `${quote(text)} is not a receipt handle of this cluster.`);
}

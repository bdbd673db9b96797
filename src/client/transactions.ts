import { Producer } from "../../gen/gantry/v1/producer_pb.js";
import { Outcome } from "../../gen/gantry/v1/transaction_pb.js";
import { parseMessageId } from "../model/ids.js";
import { text } from "./check.js";
import type { Connection } from "./connection.js";
import type { CallOptions } from "./types.js";

export async function endTransaction(
  connection: Connection,
  id: string,
  outcome: "commit" | "rollback",
  options?: CallOptions,
): Promise<{ queue: number; offset: number | undefined }> {
  text(id, "The transaction's id");
  const request = { id, outcome: outcome === "commit" ? Outcome.COMMIT : Outcome.ROLLBACK };
  const shard = parseMessageId(id)?.shard;
  const { queue, offset } = await connection.call(
    Producer.method.endTransaction,
    request,
    "repeatable",
    options,
    shard,
  );
  return { queue, offset: offset === undefined ? undefined : Number(offset) };
}

import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import type { Connection } from "../connection/connection.js";
import type { CallOptions } from "../types.js";

/** Calls a method that answers in pages, once for each page that the loop asks for. */
export async function* pages<Input extends DescMessage, Output extends DescMessage>(
  connection: Connection,
  method: DescMethodUnary<Input, Output>,
  request: MessageInitShape<Input>,
  options: CallOptions | undefined,
): AsyncGenerator<MessageShape<Output>> {
  let pageToken = "";
  do {
    const page = await connection.call(method, { ...request, pageToken }, options);
    yield page;
    pageToken = (page as MessageShape<Output> & { nextPageToken: string }).nextPageToken;
  } while (pageToken !== "");
}

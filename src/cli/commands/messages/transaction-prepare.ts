// `transaction prepare`.
import type { Command } from "commander";
import type { TopicMessage } from "../../../client/index.js";
import { GantryError } from "../../../common/model/errors.js";
import { checkMessage } from "../../../common/model/encoding/message-encoder.js";
import { checkLimit, MESSAGE_LIMITS } from "../../../common/model/messages/message-rules.js";
import { counted } from "../../../common/util/count-text.js";
import { type ClientOptions, commandLine, withClient } from "../../client.js";
import { CommandError } from "../../errors.js";
import { JSON_LINE_BYTES_MAX, parseTopicMessage } from "../../input/json-message.js";
import { LineReader } from "../../input/line-reader.js";
import { InputSource } from "../../input/source.js";
import { addVerb, nonEmpty } from "../../options.js";
import { printResult } from "../../output/output.js";

interface PrepareOptions extends ClientOptions {
  file?: string;
  transactionGroup: string;
}

async function readMessages(source: InputSource): Promise<TopicMessage[]> {
  const reader = new LineReader({ lineBytesMax: JSON_LINE_BYTES_MAX, exact: false });
  const messages: TopicMessage[] = [];
  let lineNumber: number | undefined;
  let bodyBytes = 0;
  try {
    for await (const lines of reader.read(source.chunks())) {
      for (const { number, bytes } of lines) {
        lineNumber = number;
        const { topic, ...message } = parseTopicMessage(bytes);
        checkMessage(message);
        checkLimit(MESSAGE_LIMITS.transactionMessages, messages.push({ topic, ...message }));
        checkLimit(MESSAGE_LIMITS.atomicBytes, (bodyBytes += Buffer.byteLength(message.body!)));
        lineNumber = undefined;
      }
    }
  } catch (error) {
    if (!(error instanceof GantryError)) throw error;
    const where = `Bad line ${lineNumber ?? reader.lineNumber} of ${source.name}`;
    throw new CommandError(`${where}: ${error.message} Nothing was prepared.`);
  }
  if (messages.length > 0) return messages;
  throw new CommandError(`There is no message in ${source.name}, so nothing was prepared.`);
}

async function prepare(options: PrepareOptions): Promise<void> {
  const source = await InputSource.open(options.file ?? "-");
  const messages = await readMessages(source).finally(() => source.close());
  const { id, duplicate } = await withClient(options, (client) =>
    client.producer({ transactionGroup: options.transactionGroup }).prepareAll(messages),
  );
  const lines = duplicate
    ? [`Stored nothing: this is a duplicate of ${id}.`]
    : [
        `Prepared ${id}, with ${counted(messages.length, "message")}. They are invisible until you run:`,
        `  ${commandLine(options, "transaction", "commit", id)}`,
      ];
  await printResult(options, { id, messages: messages.length, duplicate }, ...lines);
}

export function registerPrepare(transaction: Command): void {
  addVerb(
    transaction,
    "prepare",
    "Prepare several messages that have one outcome",
    "prepare --transaction-group checkout --file order.jsonl",
  )
    .requiredOption("--transaction-group <name>", "the producers that answer its check-back", nonEmpty)
    .option("-f, --file <file>", 'a JSON object a line, each with its "topic"; default: standard input', nonEmpty)
    .action(prepare);
}

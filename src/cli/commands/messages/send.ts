import { createHash } from "node:crypto";
import { type Command, Option } from "commander";
import { checkMessage } from "../../../common/model/encoding/message-encoder.js";
import type { Client, OutgoingMessage, Producer, Receipt } from "../../../client/index.js";
import { GantryError, quote } from "../../../common/model/errors.js";
import { LIMITS } from "../../../common/model/limits.js";
import { formatDuration } from "../../../common/model/quantities.js";
import { BatchWriter } from "../../output/batch-writer.js";
import { type ClientOptions, addClientOptions, commandLine, withClient } from "../../client.js";
import { CommandError, UsageError } from "../../errors.js";
import { JSON_LINE_BYTES_MAX, parseJsonMessage } from "../../input/json-message.js";
import { type Line, LineReader } from "../../input/line-reader.js";
import { LineSender } from "../../input/line-sender.js";
import { InputSource } from "../../input/source.js";
import { addExamples, choice, inRange, integer, nonEmpty, positiveInteger, time } from "../../options.js";
import { note, printResult } from "../../output/output.js";
import { showProgress } from "../../output/progress.js";
import { SETTLE_MS, interruptSignal } from "../../stop-signal.js";
import { counted, formatCount } from "../../../common/util/count-text.js";
import {
  addDeliveryFlags,
  addLabelFlags,
  checkBodyArgument,
  fieldsFromFlags,
  type MessageFlags,
} from "./message-flags.js";

interface SendOptions extends ClientOptions, MessageFlags {
  file?: string;
  format?: "lines" | "jsonl" | "raw";
  exact?: boolean;
  fromLine?: number;
  receipts?: boolean;
  transactionGroup?: string;
}

const DIGEST_CHARACTERS = 16;
const BUFFER_BYTES = 8 * 1024 * 1024;

function openProducer(client: Client, { transactionGroup }: SendOptions): Producer {
  return client.producer({ bufferBytes: BUFFER_BYTES, transactionGroup });
}

function sendOrPrepare(
  producer: Producer,
  topic: string,
  message: OutgoingMessage,
  options: SendOptions,
): Promise<Receipt> {
  if (!options.transactionGroup) return producer.send(topic, message);
  return producer
    .prepare(topic, message)
    .then(({ id, queue, duplicate }) => ({ id, queue, offset: undefined, duplicate }));
}

function sendOrPrepareAll(
  producer: Producer,
  topic: string,
  messages: readonly OutgoingMessage[],
  options: SendOptions,
): Promise<readonly (Receipt | Error)[]> {
  if (options.transactionGroup) {
    return Promise.all(
      messages.map((message) => sendOrPrepare(producer, topic, message, options).catch(GantryError.from)),
    );
  }
  return producer.sendBatch(topic, messages).catch(async (error: unknown) => {
    // Imported here, so that a server's process does not load the SDK.
    const { SendBatchError } = await import("../../../client/index.js");
    return error instanceof SendBatchError ? error.results : messages.map(() => GantryError.from(error));
  });
}

function describeReceipt(topic: string, { id, queue, offset, duplicate }: Receipt, options: SendOptions): string[] {
  const place = `${topic}, queue ${queue}${offset === undefined ? "" : `, offset ${offset}`}`;
  if (duplicate) return [`Stored nothing: this is a duplicate of ${id} in ${place}.`];
  if (options.transactionGroup) {
    return [
      `Prepared ${id} for ${place}. It is invisible until you run:`,
      `  ${commandLine(options, "transaction", "commit", id)}`,
    ];
  }
  if (offset !== undefined) return [`Sent ${id} to ${place}.`];
  return [`Scheduled ${id} for ${place}. To cancel it:`, `  ${commandLine(options, "cancel", topic, id)}`];
}

async function sendOne(topic: string, body: string | Buffer, options: SendOptions): Promise<void> {
  const message = { ...fieldsFromFlags(options), body };
  const receipt = await withClient(options, (client) =>
    sendOrPrepare(openProducer(client, options), topic, message, options),
  );
  await printResult(options, { topic, ...receipt }, ...describeReceipt(topic, receipt, options));
}

/** Only the same line in the same place is a duplicate, so another file under the same key loses nothing. */
function keyOfLine(key: string, { number, bytes }: Line): string {
  return `${key}:${number}:${createHash("sha256").update(bytes).digest("base64url").slice(0, DIGEST_CHARACTERS)}`;
}

function messageMaker(options: SendOptions): (line: Line) => OutgoingMessage | undefined {
  const flags = fieldsFromFlags(options);
  const { idempotencyKey, fromLine = 1 } = options;
  return ({ number, bytes }) => {
    if (number < fromLine) return undefined;
    const fields = idempotencyKey ? { ...flags, idempotencyKey: keyOfLine(idempotencyKey, { number, bytes }) } : flags;
    if (options.format === "jsonl") return parseJsonMessage(bytes, fields);
    if (number === 1 && !options.format && /^\{"id":"\w+","topic":/.test(bytes.toString("latin1", 0, 64))) {
      note("This looks like the output of consume --json. To send the messages in it, add --format jsonl.");
    }
    return { ...fields, body: bytes };
  };
}

function failureOf(sender: LineSender, source: InputSource): Error | undefined {
  if (!sender.failure) return undefined;
  const { lineNumber, error } = sender.failure;
  if (!(error instanceof GantryError || error instanceof CommandError)) return error;
  const aboutTheLine = error instanceof GantryError && ["INVALID_ARGUMENT", "LIMIT_EXCEEDED"].includes(error.code);
  if (error instanceof GantryError && !aboutTheLine && sender.sent === 0) return error;
  const resume = sender.sent > 0 && sender.stoppedCleanly ? ` To go on from there, add --from-line ${lineNumber}.` : "";
  const where = `${aboutTheLine ? "Bad" : "Stopped at"} line ${lineNumber} of ${source.name}`;
  return new CommandError(`${where}: ${error.message} ${sender.account()}${resume}`);
}

async function sendLines(client: Client, topic: string, source: InputSource, options: SendOptions): Promise<void> {
  const producer = openProducer(client, options);
  const reader = new LineReader({
    lineBytesMax: options.format === "jsonl" ? JSON_LINE_BYTES_MAX : LIMITS.bodyBytes,
    exact: options.exact ?? false,
  });
  const receipts = new BatchWriter<unknown>(
    (items) => items.map((item) => `${JSON.stringify(item)}\n`).join(""),
    () => sender.interrupt(new CommandError("the receipts cannot be written.")),
  );
  const sender: LineSender = new LineSender(
    {
      send: (messages) => sendOrPrepareAll(producer, topic, messages, options),
      // If receipts cannot be written, the BatchWriter's callback stops the sender.
      waitForRoom: () =>
        receipts
          .flush()
          .catch(() => undefined)
          .then(() => producer.waitForRoom()),
      countQueues: async () => (await client.admin.describeTopic(topic)).queues,
      stored: options.receipts ? (line, receipt) => receipts.add({ line, ...receipt }) : undefined,
    },
    messageMaker(options),
  );
  const stop = interruptSignal();
  stop.addEventListener("abort", () => {
    sender.interrupt(new CommandError(`interrupted by ${stop.reason}.`));
    // Closing fails the sends that the server has not answered, so the final error can count them.
    client.close({ timeoutMs: SETTLE_MS }).catch(() => undefined);
  });

  const typing = (options.file ?? "-") === "-" && process.stdin.isTTY;
  if (typing) note(`Type one message a line for ${quote(topic)}. Ctrl-D ends.`);
  const eraseProgress =
    typing || (options.receipts && process.stdout.isTTY)
      ? undefined
      : showProgress(() => ({ messages: sender.sent, bytes: source.bytesRead, totalBytes: source.totalBytes }));
  await sender.run(reader, source.chunks(sender.signal));
  eraseProgress?.();

  const tidied = reader.notes();
  if (tidied.length > 0) note(tidied.join(" ") + (options.format === "jsonl" ? "" : " --exact keeps every byte."));
  const failure = failureOf(sender, source);
  await receipts.flush().catch((error: unknown) => Promise.reject(failure ?? error));
  if (failure) throw failure;

  const { sent, duplicates } = sender;
  const summary =
    `${options.transactionGroup ? "Prepared" : "Sent"} ${counted(sent, "message")} to ${topic}.` +
    (duplicates > 0 ? ` Duplicates, which were not stored again: ${formatCount(duplicates)}.` : "");
  if (options.receipts) note(summary);
  else await printResult(options, { topic, sent, duplicates, blankLines: reader.blankLines }, summary);
}

async function send(topic: string, given: string | undefined, options: SendOptions): Promise<void> {
  const body = given === "-" && options.file === undefined ? undefined : given;
  const byLine = options.exact || options.fromLine || options.receipts;
  if (body !== undefined && options.file !== undefined) throw new UsageError("Give a body or --file, not both.");
  if (byLine && (body !== undefined || options.format === "raw")) {
    throw new UsageError("--exact, --from-line and --receipts are for a file of lines. Leave them out.");
  }
  if (body !== undefined && options.format === "jsonl") {
    throw new UsageError("--format jsonl is for a file. Pipe the object in, or give its fields as flags.");
  }
  if (options.transactionGroup && (options.delay || options.deliverAt)) {
    throw new UsageError("To delay a message of a transaction, use: gantry transaction prepare");
  }
  if (options.deliverAt && options.deliverAt.getTime() - Date.now() > LIMITS.delayMs) {
    throw new UsageError(`--deliver-at is too far ahead. Give a time within ${formatDuration(LIMITS.delayMs)}.`);
  }
  // Otherwise a bad flag would be reported as a fault of the file's first line.
  checkMessage(fieldsFromFlags(options));
  if (body !== undefined) return sendOne(topic, checkBodyArgument(body, " with --format raw"), options);

  const source = await InputSource.open(options.file ?? "-");
  try {
    if (options.format === "raw") await sendOne(topic, await source.readBody(), options);
    else await withClient(options, (client) => sendLines(client, topic, source, options));
  } finally {
    source.close();
  }
}

export function registerSend(program: Command): void {
  const command = program
    .command("send")
    .aliases(["produce", "pub"])
    .description("Send one message, or a file of them")
    .argument("<topic>")
    .argument("[body]", "without it, or with -, messages are read from --file or standard input")
    .optionsGroup("The message:");
  addDeliveryFlags(addLabelFlags(command))
    .addOption(
      new Option("-q, --queue <n>", "pick the queue by hand")
        .argParser(integer)
        .conflicts(["orderKey", "idempotencyKey"]),
    )
    .option("--delay <duration>", "hold it back for this long", inRange({ unit: "duration", max: LIMITS.delayMs }))
    .addOption(new Option("--deliver-at <time>", "hold it back until this time").argParser(time).conflicts("delay"))
    .option(
      "--idempotency-key <key>",
      "sending the same message, or the same line of a file, again stores nothing",
      nonEmpty,
    )
    .option("--transaction-group <name>", "send a half message, to commit or roll back later", nonEmpty)
    .optionsGroup("A file of messages:")
    .option("-f, --file <file>", "the file, or - for standard input", nonEmpty)
    .option(
      "--format <format>",
      "lines (default): a body a line; jsonl: an object a line; raw: all as one body",
      choice("lines", "jsonl", "raw"),
    )
    .option("--exact", "keep blank lines, carriage returns and the encoding as they are")
    .option("--from-line <n>", "start at this line", positiveInteger)
    .option("--receipts", "print each message's line, id, queue and offset as JSON")
    .action(send);
  addExamples(
    addClientOptions(command),
    "gantry send orders paid --tag payment -k order-17 -H region=eu",
    "gantry send logs --file app.log",
    "gantry send images --file photo.jpg --format raw",
    'gantry send reminders "call back" --delay 30m',
    "gantry consume orders --json | gantry send orders-copy --format jsonl",
  );
}

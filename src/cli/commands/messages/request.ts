import type { Command } from "commander";
import type { OutgoingMessage } from "../../../client/index.js";
import { type ClientOptions, addClientOptions, withClient } from "../../client.js";
import { InputSource } from "../../input/source.js";
import { addExamples, duration, nonEmpty } from "../../options.js";
import { formatMessages, type MessageFormat } from "../../output/message-output.js";
import { printResult, write } from "../../output/output.js";
import { addProperty, checkBodyArgument } from "./send.js";

interface MessageOptions extends ClientOptions, MessageFormat {
  tag?: string;
  orderKey?: string;
  property?: [string, string][];
  idempotencyKey?: string;
  wait?: number;
}

async function messageOf(given: string | undefined, options: MessageOptions): Promise<OutgoingMessage> {
  const { tag, orderKey, idempotencyKey, property } = options;
  const fields = { tag, orderKey, idempotencyKey, properties: property && Object.fromEntries(property) };
  if (given !== undefined && given !== "-") return { ...fields, body: checkBodyArgument(given) };
  const source = await InputSource.open("-");
  return { ...fields, body: await source.readBody().finally(() => source.close()) };
}

async function request(topic: string, body: string | undefined, options: MessageOptions): Promise<void> {
  const message = await messageOf(body, options);
  const answer = await withClient(options, (client) => client.request(topic, message, { timeoutMs: options.wait }));
  await write(formatMessages([answer], options));
}

async function reply(topic: string, id: string, body: string | undefined, options: MessageOptions): Promise<void> {
  const message = await messageOf(body, options);
  const { duplicate } = await withClient(options, (client) => client.reply({ topic, id }, message));
  const text = duplicate ? `Stored nothing: ${id} has a reply already.` : `Replied to ${id}.`;
  await printResult(options, { id, duplicate }, text);
}

function addMessageOptions(command: Command): Command {
  return command
    .argument("[body]", "without it, or with -, all of standard input")
    .option("-t, --tag <tag>", "one label", nonEmpty)
    .option("-H, --property <name=value>", "a header; may be repeated", addProperty);
}

export function registerRequest(program: Command): void {
  const asking = program.command("request").description("Send one message, and print its reply").argument("<topic>");
  addMessageOptions(asking)
    .option("-k, --order-key <key>", "messages with the same one are processed in sequence", nonEmpty)
    .option("--idempotency-key <key>", "asking again stores nothing, and gets the same reply", nonEmpty)
    .option("--wait <duration>", "how long to wait for the reply (default: as --timeout)", duration)
    .option("--raw", "print no line end after the body")
    .action(request);
  addExamples(addClientOptions(asking), "gantry request quotes sku-1 --wait 2s");

  const answering = program
    .command("reply")
    .description("Answer a request")
    .argument("<topic>")
    .argument("<id>", "the request's, as consume --json printed it");
  addMessageOptions(answering).action(reply);
  addExamples(addClientOptions(answering), 'gantry reply quotes 000000000001000000000007 "9.99"');
}

import type { Command } from "commander";
import type { OutgoingMessage } from "../../../client/index.js";
import { LIMITS } from "../../../common/model/limits.js";
import { type ClientOptions, addClientOptions, withClient } from "../../client.js";
import { InputSource } from "../../input/source.js";
import { addExamples, inRange, nonEmpty } from "../../options.js";
import { formatMessages, type MessageFormat } from "../../output/message-output.js";
import { printResult, write } from "../../output/output.js";
import {
  addDeliveryFlags,
  addLabelFlags,
  checkBodyArgument,
  fieldsFromFlags,
  type MessageFlags,
} from "./message-flags.js";

interface MessageOptions extends ClientOptions, MessageFlags, MessageFormat {
  wait?: number;
}

const BODY_HELP = "without it, or with -, all of standard input";

async function messageOf(given: string | undefined, options: MessageOptions): Promise<OutgoingMessage> {
  const fields = fieldsFromFlags(options);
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

export function registerRequest(program: Command): void {
  const asking = program
    .command("request")
    .description("Send one message, and print its reply")
    .argument("<topic>")
    .argument("[body]", BODY_HELP);
  const wait = inRange({ unit: "duration", min: 1, max: LIMITS.requestTimeoutMs });
  addDeliveryFlags(addLabelFlags(asking))
    .option("--idempotency-key <key>", "asking again stores nothing, and gets the same reply", nonEmpty)
    .option("--wait <duration>", "how long to wait for the reply; default as --timeout", wait)
    .option("--raw", "print no line end after the body")
    .action(request);
  addExamples(addClientOptions(asking), "gantry request quotes sku-1 --wait 2s");

  const answering = program
    .command("reply")
    .description("Answer a request")
    .argument("<topic>")
    .argument("<id>", "the request's id, as consume --json printed it")
    .argument("[body]", BODY_HELP);
  addLabelFlags(answering).action(reply);
  addExamples(addClientOptions(answering), 'gantry reply quotes 000000000001000000000007 "9.99"');
}

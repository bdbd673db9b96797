// `gantry export` and `gantry apply`.
import type { Client } from "../../../client/index.js";
import { GantryError } from "../../../common/model/errors.js";
import { counted } from "../../../common/util/count-text.js";
import { type ClientOptions, withClient } from "../../client.js";
import { confirm, type ConfirmOptions } from "../../output/confirm.js";
import { note, print, printJson, printResult, write } from "../../output/output.js";
import {
  exportedGroup,
  formatDefinitions,
  principalInFile,
  principalSettings,
  readDefinitions,
  topicInFile,
} from "./definitions-file.js";
import { type Change, type Current, Planner } from "./plan.js";
import { Problems } from "./yaml-reader.js";

const CALLS_AT_ONCE = 16;
const SIGNS = { create: "+", update: "~", delete: "-" } as const;

export interface ApplyOptions extends ClientOptions, ConfirmOptions {
  file: string;
  dryRun?: boolean;
  prune?: boolean;
}

async function collect<Item>(items: AsyncIterable<Item>): Promise<Item[]> {
  const all: Item[] = [];
  for await (const item of items) all.push(item);
  return all;
}

async function readCurrent({ admin, access }: Client): Promise<Current> {
  const topics = await admin.listTopics();
  const groups = await admin.listGroups();
  const principals = await collect(access.listPrincipals()).then(
    (found) => found.map(principalSettings),
    (caught: unknown): GantryError => {
      const error = GantryError.from(caught);
      if (error.code === "PERMISSION_DENIED" || error.code === "UNAUTHENTICATED") return error;
      throw error;
    },
  );
  return { topics, groups, principals };
}

/** Works on several items at once. After a failure it starts no more, waits for those under way, and throws. */
async function forEach<Item>(items: readonly Item[], work: (item: Item) => Promise<unknown>): Promise<void> {
  const waiting = items.toReversed();
  const worker = async (): Promise<void> => {
    try {
      while (waiting.length > 0) await work(waiting.pop()!);
    } finally {
      waiting.length = 0;
    }
  };
  const workers = Array.from({ length: CALLS_AT_ONCE }, worker);
  await Promise.allSettled(workers);
  await Promise.all(workers);
}

export async function exportDefinitions(options: ClientOptions): Promise<void> {
  const { topics, groups, principals } = await withClient(options, readCurrent);
  const sections = {
    topics: topics.map(topicInFile),
    groups: groups.map(exportedGroup),
    principals: principals instanceof GantryError ? undefined : principals.map(principalInFile),
  };
  if (principals instanceof GantryError) note(`Principals are left out. ${principals.reason}`);
  await (options.json ? printJson(sections) : write(formatDefinitions(sections)));
}

function titleOf({ kind, name, topic }: Change): string {
  return `${kind} ${name}${topic === undefined ? "" : ` of topic ${topic}`}`;
}

async function carryOut(client: Client, changes: readonly Change[]): Promise<void> {
  let done = 0;
  const run = async (change: Change): Promise<void> => {
    await change.run(client).catch((caught: unknown): never => {
      const { code, reason, hint } = GantryError.from(caught);
      throw new GantryError(code, `Could not ${change.action} ${titleOf(change)}: ${reason}`, { hint });
    });
    done++;
  };
  // A group needs its topic, and nothing is deleted until all else has worked.
  const stageOf = ({ action, kind }: Change): string => `${action === "delete"} ${kind}`;
  try {
    for (const stage of new Set(changes.map(stageOf)))
      await forEach(
        changes.filter((one) => stageOf(one) === stage),
        run,
      );
  } catch (caught) {
    note(`Made ${done} of ${counted(changes.length, "change")}. Applying the file again makes the rest.`);
    throw caught;
  }
}

export async function applyDefinitions(options: ApplyOptions): Promise<void> {
  const { file, dryRun = false, prune = false } = options;
  const problems = new Problems();
  const definitions = await readDefinitions(file, problems);
  problems.stopIfAny();
  await withClient(options, async (client: Client): Promise<void> => {
    const brokers = (await client.admin.describeCluster()).brokers.map(({ name }) => name);
    const planner = new Planner(await readCurrent(client), await client.access.whoAmI(), brokers, problems);
    const changes = planner.plan(definitions, prune);
    problems.stopIfAny();
    const losses = new Map<Change, string[]>();
    await forEach(changes, async (change) => losses.set(change, (await change.losses?.(client)) ?? []));
    const linesOf = (change: Change): string[] => [
      `${SIGNS[change.action]} ${titleOf(change)}`,
      ...change.details.map((line) => `    ${line}`),
      ...losses.get(change)!.map((loss) => `    ! This will ${loss}.`),
    ];
    if (!options.json) await print(changes.flatMap(linesOf));
    note(...planner.notes);
    const removals = changes.flatMap((change) => losses.get(change)!);
    if (!dryRun) {
      const more = removals.length > 1 ? `, with ${counted(removals.length - 1, "more removal")}` : "";
      if (removals.length > 0) await confirm(options, removals[0]! + more);
      await carryOut(client, changes);
    }
    const count = counted(changes.length, "change");
    const summary = dryRun ? `Would make ${count}. Nothing was changed.` : `Made ${count}.`;
    await printResult(
      options,
      { dryRun, changes: changes.map((change) => ({ ...change, losses: losses.get(change) })) },
      changes.length > 0 ? summary : "Nothing to change.",
    );
  });
}

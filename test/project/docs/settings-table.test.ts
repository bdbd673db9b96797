// Holds the table in docs/settings.md to the .proto files. To rewrite it, run this file with --update.
import { hasOption } from "@bufbuild/protobuf";
import { format, resolveConfig } from "prettier";
import { expect, it } from "vitest";
import { GroupSchema } from "../../../gen/gantry/v1/group_pb.js";
import { setting as settingOption } from "../../../gen/gantry/v1/options_pb.js";
import { TopicSchema } from "../../../gen/gantry/v1/topic_pb.js";
import { showSetting } from "../../../src/cli/commands/setting-flags.js";
import { type Setting, settingOf } from "../../../src/common/model/settings.js";
import { readPage } from "./pages.js";

/** What the command does by hand. */
const BY_HAND: Record<string, { flag?: string; values?: string; default?: string }> = {
  broker: { values: "a broker's name", default: "the only broker" },
  filter: { flag: "`--tags`, `--filter`", values: "[tags and SQL](filters.md)", default: "all messages" },
  start: { flag: "`--from`", values: "earliest, latest, a time", default: "earliest" },
  paused: { flag: "`group pause`, `group resume`" },
};

function valuesOf(setting: Setting): string {
  const { kind, choices, min, max, maxCount, zeroWord } = setting;
  if (kind === "choice") return choices.join(", ");
  if (kind === "boolean") return "true, false";
  const show = (value: number) => showSetting({ ...setting, zeroWord: "" }, value);
  const range =
    max < Number.MAX_SAFE_INTEGER
      ? `${show(min)} to ${show(max)}`
      : min > 0
        ? `from ${show(min)}`
        : `any ${setting.unit}`;
  return kind === "numbers" ? `up to ${maxCount}, each ${range}` : range + (zeroWord && `, or ${zeroWord}`);
}

function rowOf(setting: Setting): string[] {
  const { field, flag, defaultValue, change, help } = setting;
  const byHand = BY_HAND[field.name];
  return [
    field.parent.name,
    `\`${field.name}\``,
    byHand?.flag ?? `\`${flag}\``,
    byHand?.default ??
      [defaultValue!]
        .flat()
        .map((one) => showSetting(setting, one))
        .join(", "),
    byHand?.values ?? valuesOf(setting),
    { any: "yes", never: "no", "increase only": "only up" }[change],
    help[0]!.toUpperCase() + help.slice(1),
  ];
}

const fields = [TopicSchema, GroupSchema].flatMap((schema) => schema.fields);

it("declares every field of a topic and a group as a setting, except their names", () => {
  expect(fields.filter((field) => !hasOption(field, settingOption)).map(({ name }) => name)).toEqual([
    "name",
    "name",
    "topic",
  ]);
});

it("lists every setting as the .proto files declare it", async () => {
  const headings = ["Of", "Setting", "Flag", "Default", "Values", "Can change", "Meaning"];
  const settings = fields.filter((field) => hasOption(field, settingOption)).map(settingOf);
  const table = [headings, headings.map(() => "-"), ...settings.map(rowOf)].map((row) => `| ${row.join(" | ")} |\n`);
  const { path, text } = readPage("docs/settings.md");
  const page = text.replace(/(^\|.*\n)+/m, () => table.join(""));
  await expect(await format(page, { ...(await resolveConfig(path)), filepath: path })).toMatchFileSnapshot(path);
});

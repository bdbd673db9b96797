import { existsSync, readdirSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { expect, it } from "vitest";
import { SETTING_NAMES, settingsTakenBy } from "../../../src/server/config/config-settings.js";
import { ETCD_SETTING_NAMES } from "../../../src/server/config/etcd-settings.js";
import { createProgram } from "../../../src/cli/program.js";
import { leaves } from "../../support/command-lines.js";
import { PROJECT_ROOT } from "../../support/gantry-process.js";
import { PAGES, readPage } from "./pages.js";

/** The anchors that GitHub gives a page's headings. */
function anchorsOf(page) {
  const counts = new Map();
  return [...page.prose.matchAll(/^#+ (.*)/gm)].map(([, heading]) => {
    const anchor = heading
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-");
    const earlier = counts.get(anchor) ?? 0;
    counts.set(anchor, earlier + 1);
    return earlier ? `${anchor}-${earlier}` : anchor;
  });
}

function leadsSomewhere(page, link) {
  const [file, anchor] = link.split("#");
  const path = file ? resolve(dirname(page.path), file) : page.path;
  const target = PAGES.find((other) => other.path === path);
  return anchor ? target && anchorsOf(target).includes(anchor) : existsSync(path);
}

/** Whether the words start with a command, and have only flags that it takes. Arguments may be left out. */
function namesCommand(program, words) {
  let command = program;
  for (const word of words) {
    if (command.commands.length === 0 || !/^[a-z]/.test(word)) break;
    command = command.commands.find((child) => [child.name(), ...child.aliases()].includes(word));
    if (!command) return false;
  }
  const flags = ["--help", ...command.options.map((option) => option.long)];
  return words.every((word) => !/^--\w/.test(word) || flags.includes(word));
}

function matchesOf(pattern) {
  return PAGES.flatMap((page) => [...page.prose.matchAll(pattern)].map(([, text]) => ({ page, text })));
}

const located = ({ page, text }) => `${page.name}: ${text}`;

it("has relative links that lead to a file and a heading", () => {
  const links = matchesOf(/\]\((?!https?:)([^)\s]+)\)/g);
  expect(links.length).toBeGreaterThan(100);
  expect(links.filter(({ page, text }) => !leadsSomewhere(page, text)).map(located)).toEqual([]);
});

it("names only real commands and flags in its sentences", () => {
  const program = createProgram();
  const mentions = matchesOf(/`(?:npx )?gantry ([^`]+)`/g);
  expect(mentions.length).toBeGreaterThan(50);
  expect(mentions.filter(({ text }) => !namesCommand(program, text.split(/\s+/))).map(located)).toEqual([]);
});

it("lists every page in the README", () => {
  const { text } = readPage("README.md");
  expect(
    PAGES.slice(1)
      .filter(({ name }) => !text.includes(`](${name})`))
      .map(({ name }) => name),
  ).toEqual([]);
});

it("lists every command in the command line's page", () => {
  const rows = readPage("docs/cli.md").text.match(/^\|.*/gm);
  const missing = leaves(createProgram())
    .map((leaf) => (leaf.parent.parent ? [leaf.parent.name(), leaf.name()] : [leaf.name()]))
    .filter((names) => !rows.some((row) => names.every((name) => row.includes(`\`${name}\``))));
  expect(missing).toEqual([]);
});

it("describes every flag on some page", () => {
  const described = new Set(PAGES.flatMap(({ text }) => text.match(/--[a-z-]+/g) ?? []));
  const options = leaves(createProgram()).flatMap((leaf) => leaf.options.filter((option) => !option.negate));
  expect(options.map((option) => option.long).filter((flag) => !described.has(flag))).toEqual([]);
});

it.each(["serve", "nameserver", "broker"])("lists the settings that %s takes", (command) => {
  const { text } = readPage("docs/configuration.md");
  const common = /^All three commands take (.*?)\n\n/ms.exec(text)[1];
  const own = new RegExp(`^\\| \`${command}\` +\\|([^|]*)`, "m").exec(text.slice(text.indexOf("Also takes")))[1];
  const listed = [...(common + own).matchAll(/`(\w+)`/g)].map((match) => match[1]);
  const security = SETTING_NAMES.filter((name) => /^(tls|authRollout|clusterKey|insecure|allowPlaintext)/.test(name));
  const linked = [...security, ...(own.includes("#etcd") ? ETCD_SETTING_NAMES : [])];
  expect([...listed, ...linked].sort()).toEqual(settingsTakenBy(command).sort());
});

it("lists every folder of the source in the architecture", () => {
  const { text } = readPage("docs/architecture.md");
  expect(readdirSync(join(PROJECT_ROOT, "src")).filter((name) => !text.includes(`| \`${name}\``))).toEqual([]);
});

// The pages in the root and under docs/, taken apart for the tests that hold them to the product.
import { readFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { PROJECT_ROOT } from "../../support/gantry-process.js";

const FENCED = /^ *```(\w*)\n(.*?)^ *```$/gms;

export function readPage(name) {
  const path = join(PROJECT_ROOT, name);
  const text = readFileSync(path, "utf8");
  return {
    name,
    path,
    text,
    prose: text.replace(FENCED, ""),
    blocks: (language) => [...text.matchAll(FENCED)].filter((match) => match[1] === language).map((match) => match[2]),
  };
}

export const PAGES = [
  "README.md",
  "CONTRIBUTING.md",
  "CHANGELOG.md",
  ...readdirSync(join(PROJECT_ROOT, "docs")).map((name) => `docs/${name}`),
]
  .filter((name) => name.endsWith(".md"))
  .map(readPage);

/** Every page's blocks of one language. It throws rather than let a test pass on none. */
export function blocksOf(language) {
  const blocks = PAGES.flatMap((page) => page.blocks(language).map((code) => ({ page: page.name, code })));
  if (blocks.length === 0) throw new Error(`No page has a ${language} block.`);
  return blocks;
}

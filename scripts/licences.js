// The licences that must ship with a bundle.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const root = fileURLToPath(new URL("..", import.meta.url));
const read = (...parts) => readFileSync(join(root, ...parts), "utf8");
const folderOf = (path) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0];

/** Buf's packages have no licence file. Their notices head each source file, and refer to the Apache licence. */
function noticesIn(paths) {
  const notices = paths.flatMap((path) => /^\/\/ Copyright.*\n(\/\/.*\n)*/m.exec(read(path))?.[0] ?? []);
  const text = [...new Set(notices)].join("\n").replace(/^\/\/ ?/gm, "");
  if (!text.includes("Apache License, Version 2.0")) throw new Error(`Found no licence for ${folderOf(paths[0])}.`);
  return `${text}\n${read("node_modules/@grpc/grpc-js/LICENSE")}`;
}

/** Of every package in esbuild's metafile, whose paths are from the project's root. */
export function licences({ inputs }) {
  const paths = Object.keys(inputs).filter(folderOf);
  const licence = (folder) => {
    const { name, version } = JSON.parse(read(folder, "package.json"));
    const files = readdirSync(join(root, folder)).filter((each) => /^(licen[cs]e|notice)/i.test(each));
    const text = files.map((file) => read(folder, file)).join("\n");
    return `${name} ${version}\n\n${text || noticesIn(paths.filter((path) => folderOf(path) === folder))}\n`;
  };
  return [...new Set(paths.map(folderOf))].sort().map(licence).join("\n");
}

// Checks the direction of imports between the folders of src/.
import { readFileSync } from "node:fs";
import { join, posix } from "node:path";
import { fileURLToPath } from "node:url";
import typescript from "typescript";
import { filesIn, root } from "./project.js";

/** A folder imports only from rows above its own. */
const LAYERS = [
  ["gen"],
  ["model"],
  ["storage"],
  ["messaging"],
  ["replication"],
  ["shard"],
  ["nameserver"],
  ["broker"],
  ["rpc"],
  ["routing"],
  ["client"],
  ["peers"],
  ["api"],
  ["grpc", "http", "rocketmq"],
  ["app"],
  ["cli", "console"],
];

/** The SDK and all that it loads stay free of the broker. */
const ONLY = {
  rpc: ["gen", "model"],
  routing: ["gen", "model", "rpc"],
  client: ["gen", "model", "rpc", "routing"],
  console: ["gen", "model"],
};

const PURE_PACKAGES = /^(@bufbuild\/protobuf|node:(buffer|crypto|util))(\/|$)/;
const IMPURE_CALLS = /\b(Date\.now|performance\.now|Math\.random|set(Timeout|Interval|Immediate)|console\.\w+)\(/;

function folderOf(path) {
  const parts = path.split("/");
  return parts[0] === "src" ? parts[1] : parts[0];
}

function layerOf(folder) {
  return LAYERS.findIndex((row) => row.includes(folder));
}

function importProblem(file, specifier) {
  const from = folderOf(file);
  if (!specifier.startsWith(".")) {
    return from === "messaging" && !PURE_PACKAGES.test(specifier) ? "messaging does no I/O" : undefined;
  }
  const target = posix.join(posix.dirname(file), specifier);
  const to = folderOf(target);
  if (to === from) return undefined;
  if (layerOf(to) < 0 || layerOf(to) >= layerOf(from)) return `${from} may not import ${to}`;
  if (ONLY[from] && !ONLY[from].includes(to)) return `${from} imports only ${ONLY[from].join(", ")}`;
  if (from === "cli" && to === "client" && target !== "src/client/index.js") return "cli uses only the public SDK";
  return undefined;
}

/** What is wrong with one source file, given by its path from the project's root and its text. */
export function findProblems(file, text) {
  if (layerOf(folderOf(file)) < 0) return [`${file}: its folder has no place among the layers`];
  const problems = typescript.preProcessFile(text, true, true).importedFiles.flatMap(({ fileName }) => {
    const problem = importProblem(file, fileName);
    return problem ? [`${file}: imports ${fileName}, but ${problem}`] : [];
  });
  const impure = folderOf(file) === "messaging" && IMPURE_CALLS.exec(text);
  return impure ? [...problems, `${file}: calls ${impure[1]}, but messaging is pure`] : problems;
}

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  const problems = filesIn("src")
    .filter((file) => /\.tsx?$/.test(file))
    .flatMap((file) => findProblems(file, readFileSync(join(root, file), "utf8")));
  for (const problem of problems) console.error(problem);
  process.exitCode = problems.length > 0 ? 1 : 0;
}

// Checks that imports in src/ point one way, between folders and between files.
import { readFileSync } from "node:fs";
import { join, posix } from "node:path";
import { fileURLToPath } from "node:url";
import typescript from "typescript";
import { filesIn, root } from "./project.js";

const COMMON = ["gen", "common"];
const ENGINE = ["gen", "common/util", "common/model"];
const CLUSTER = [...COMMON, "engine"];
const SERVER = [...CLUSTER, "cluster"];

/** What each folder may import, besides itself. */
const ALLOWED = {
  "common/util": [],
  "common/model": ["gen", "common/util"],
  "common/rpc": COMMON,
  "engine/log": ENGINE,
  "engine/state": [...ENGINE, "engine/log"],
  "engine/shard": [...ENGINE, "engine/log", "engine/state"],
  "engine/offline": [...ENGINE, "engine"],
  "cluster/replica": [...CLUSTER, "cluster/nameserver"],
  "cluster/nameserver": CLUSTER,
  "cluster/broker": [...CLUSTER, "cluster/nameserver", "cluster/replica"],
  "cluster/routing": COMMON,
  "cluster/peers": SERVER,
  "server/api": SERVER,
  "server/grpc": [...SERVER, "server/api"],
  "server/http": [...SERVER, "server/api", "server/grpc"],
  "server/rocketmq": [...SERVER, "server/api", "server/grpc"],
  server: SERVER,
  client: COMMON,
  console: ["gen", "common/util", "common/model"],
  cli: [...SERVER, "server", "client/index.js"],
};

const PURE_FOLDER = "engine/state";
const PURE_PACKAGES = /^(@bufbuild\/protobuf|node:(buffer|crypto|util))(\/|$)/;
const IMPURE_CALLS = /\b(Date\.now|performance\.now|Math\.random|set(Timeout|Interval|Immediate)|console\.\w+)\(/;

function isIn(path, folder) {
  return `${path.replace(/^src\//, "")}/`.startsWith(`${folder}/`);
}

function importsOf(text) {
  return typescript.preProcessFile(text, true, true).importedFiles.map(({ fileName }) => fileName);
}

function importProblem(file, folder, specifier) {
  if (!specifier.startsWith(".")) {
    return folder === PURE_FOLDER && !PURE_PACKAGES.test(specifier) ? `${folder} does no I/O` : undefined;
  }
  const target = posix.join(posix.dirname(file), specifier);
  if ([folder, ...ALLOWED[folder]].some((allowed) => isIn(target, allowed))) return undefined;
  return `${folder} imports only ${ALLOWED[folder].join(", ") || "itself"}`;
}

/** What is wrong with one source file, given by its path from the project's root and its text. */
export function findProblems(file, text) {
  const folder = Object.keys(ALLOWED).find((candidate) => isIn(file, candidate));
  if (!folder) return [`${file}: its folder has no place among the layers`];
  const problems = importsOf(text).flatMap((specifier) => {
    const problem = importProblem(file, folder, specifier);
    return problem ? [`${file}: imports ${specifier}, but ${problem}`] : [];
  });
  const impure = folder === PURE_FOLDER && IMPURE_CALLS.exec(text);
  return impure ? [...problems, `${file}: calls ${impure[1]}, but ${folder} is pure`] : problems;
}

/** The import cycles among `texts`, a map from each file's path to its text. Imports of types count too. */
export function findCycles(texts) {
  const stemOf = (path) => path.replace(/\.[jt]sx?$/, "");
  const files = new Map([...texts.keys()].map((file) => [stemOf(file), file]));
  const finished = new Set();
  const cycles = [];
  const visit = (file, path) => {
    if (path.includes(file)) cycles.push(`Import cycle: ${[...path.slice(path.indexOf(file)), file].join(" → ")}`);
    else if (!finished.has(file)) {
      const relative = importsOf(texts.get(file)).filter((specifier) => specifier.startsWith("."));
      for (const specifier of new Set(relative)) {
        const target = files.get(stemOf(posix.join(posix.dirname(file), specifier)));
        if (target) visit(target, [...path, file]);
      }
      finished.add(file);
    }
  };
  for (const file of texts.keys()) visit(file, []);
  return cycles;
}

if (process.argv[1] === fileURLToPath(import.meta.url)) {
  const sources = filesIn("src").filter((file) => /\.(tsx?|cts)$/.test(file));
  const texts = new Map(sources.map((file) => [file, readFileSync(join(root, file), "utf8")]));
  const problems = [...[...texts].flatMap(([file, text]) => findProblems(file, text)), ...findCycles(texts)];
  for (const problem of problems) console.error(problem);
  process.exitCode = problems.length > 0 ? 1 : 0;
}

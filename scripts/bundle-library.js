// Makes what programs import: dist/lib, a CommonJS bundle for each entry point of package.json. One format serves both
// `import` and `require`, so no class exists twice. The dependencies are inside, because as they come they stall under
// a test's fake timers, read files from beside themselves, and cannot be loaded by Jest or from an ESM bundle.
import { cpSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { createRequire, isBuiltin } from "node:module";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { licences } from "./licences.js";

const root = fileURLToPath(new URL("..", import.meta.url));
const require = createRequire(import.meta.url);

const ENTRY_POINTS = { index: "client/index.js", v1: "client/v1/index.js", server: "server/server.js" };
const REAL_TIME = join(root, "scripts/real-time.js");

/**
 * An ES module with a constant for each of `names` in `source`, and only those that are used. Importing CommonJS would
 * instead call a getter at each use of a name, which cost a twentieth of a send.
 */
function constantsOf(source, names) {
  const constants = names.map((name) => `export const ${name} = /* @__PURE__ */ (() => all.${name})();`);
  return `const all = ${source};\nexport default all;\n${constants.join("\n")}`;
}

/** A bundler that makes ESM has no `require` to leave for Node's own modules. */
function builtins(build) {
  build.onResolve({ filter: /^[\w:/]+$/ }, ({ path, kind }) => {
    if (!isBuiltin(path)) return undefined;
    return { path: path.replace(/^node:/, ""), namespace: kind === "require-call" ? "required" : "imported" };
  });
  build.onLoad({ filter: /^timers\/promises$/, namespace: "imported" }, () => ({
    contents: `export { sleep as setTimeout } from ${JSON.stringify(REAL_TIME)};`,
    resolveDir: root,
  }));
  const builtin = (path) => `process.getBuiltinModule("node:${path}")`;
  build.onLoad({ filter: /./, namespace: "required" }, ({ path }) => ({
    contents: `module.exports = ${builtin(path)};`,
  }));
  build.onLoad({ filter: /./, namespace: "imported" }, ({ path }) => ({
    contents: constantsOf(builtin(path), Object.keys(require(`node:${path}`))),
  }));
}

/** Every entry point throws the same GantryError. */
function sharedErrors(build) {
  build.onResolve({ filter: /^\.\/errors\.cjs$/ }, ({ path }) => ({ path, external: true }));
  build.onLoad({ filter: /[\\/]src[\\/]common[\\/]model[\\/]errors\.js$/ }, () => ({
    contents: constantsOf(
      'require("./errors.cjs")',
      Object.keys(require(join(build.initialOptions.outdir, "errors.cjs"))),
    ),
  }));
}

/** Rewrites the one call in a file that finds something at run time. The build fails if the call is gone. */
function rewrite(build, filter, call, replacement) {
  build.onLoad({ filter }, ({ path }) => {
    const source = readFileSync(path, "utf8");
    if (!call.test(source)) throw new Error(`${path} no longer has ${call}.`);
    return { contents: source.replace(call, () => replacement(path)) };
  });
}

/** Once a user has bundled this, no file lies beside it. */
function embeddedFiles(build) {
  rewrite(build, /[\\/]console-files\.js$/, /^[^]*$/, (path) => {
    const folder = join(dirname(path), "../../console");
    const files = Object.fromEntries(
      readdirSync(folder).map((name) => [name, readFileSync(join(folder, name), "utf8")]),
    );
    return `const FILES = ${JSON.stringify(files)};\nexport const readConsoleFile = async (name) => FILES[name];`;
  });
  rewrite(build, /[\\/]reflection-v1(alpha)?\.js$/, /protoLoader\.loadSync\(protoPath/, (path) => {
    const proto = join(
      dirname(path),
      "../../proto/grpc/reflection",
      /v1\w*(?=\.js$)/.exec(path)[0],
      "reflection.proto",
    );
    return `protoLoader.fromJSON(${JSON.stringify(createRequire(path)("protobufjs").loadSync(proto))}`;
  });
  rewrite(build, /[\\/](client.tracing|server.reflection)\.js$/, /createRequire\(import\.meta\.url\)/, () => "require");
}

/** TypeScript takes a declaration's format from the nearest package.json, so CommonJS projects need a copy. */
function copyDeclarations(built, target) {
  const filter = (path) => path.endsWith(".d.ts") || statSync(path).isDirectory();
  for (const folder of ["src", "gen"]) cpSync(join(built, folder), join(target, folder), { recursive: true, filter });
  writeFileSync(join(target, "package.json"), '{ "type": "commonjs" }\n');
}

/** `folder` takes the place of dist, and has the compiler's output and the console. */
export async function bundleLibrary(folder) {
  // Loaded here, because the build imports this file before anything is installed.
  const { build } = require("esbuild");
  const built = join(root, folder);
  const options = {
    absWorkingDir: root,
    outdir: join(built, "lib"),
    outExtension: { ".js": ".cjs" },
    bundle: true,
    platform: "node",
    format: "cjs",
    target: "node20.19",
    logOverride: { "empty-import-meta": "error" },
  };
  await build({ ...options, entryPoints: [join(built, "src/common/model/errors.js")], keepNames: true });
  const { metafile } = await build({
    ...options,
    entryPoints: Object.entries(ENTRY_POINTS).map(([out, file]) => ({ in: join(built, "src", file), out })),
    external: ["@bufbuild/protobuf", "@opentelemetry/api"],
    inject: [REAL_TIME],
    define: { __dirname: '""' },
    plugins: [builtins, sharedErrors, embeddedFiles].map((setup) => ({ name: setup.name, setup })),
    metafile: true,
  });
  writeFileSync(join(built, "lib/LICENSES.txt"), licences(metafile));
  copyDeclarations(built, join(built, "lib/types"));
}

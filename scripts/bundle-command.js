// Replaces the command's main.js with a bundle of a few files. Loading its hundreds of modules one by one took a third
// of a server's start. The dependencies stay outside.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join, relative } from "node:path";
import { fileURLToPath } from "node:url";

const root = fileURLToPath(new URL("..", import.meta.url));

/** A module still finds the files that lie beside the compiler's output for it. */
function keepOwnUrls(build) {
  build.onLoad({ filter: /\.js$/ }, ({ path }) => {
    const own = relative(build.initialOptions.outdir, path).replaceAll("\\", "/");
    const url = `new URL(${JSON.stringify(own)}, import.meta.url).href`;
    return { contents: readFileSync(path, "utf8").replaceAll("import.meta.url", url) };
  });
}

/** `folder` takes the place of dist, and has the compiler's output. */
export async function bundleCommand(folder) {
  // Loaded here, because the build imports this file before anything is installed.
  const { build } = createRequire(import.meta.url)("esbuild");
  const main = join(root, folder, "src/cli/main.js");
  await build({
    absWorkingDir: join(root, folder),
    entryPoints: [main],
    outdir: dirname(main),
    allowOverwrite: true,
    chunkNames: "part-[hash]",
    bundle: true,
    splitting: true,
    packages: "external",
    platform: "node",
    format: "esm",
    target: "node20.19",
    plugins: [{ name: "keepOwnUrls", setup: keepOwnUrls }],
  });
}

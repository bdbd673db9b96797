// Bundles the web console. The build calls this; run it alone to see a change to src/console at once.
import { copyFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { licences } from "./licences.js";

const root = fileURLToPath(new URL("..", import.meta.url));

/** `folder` takes the place of dist. */
export function bundleConsole(folder) {
  const [source, target] = [join(root, "src/console"), join(root, folder, "src/console")];
  // Loaded here, because the build imports this file before anything is installed.
  const { metafile } = createRequire(import.meta.url)("esbuild").buildSync({
    absWorkingDir: root,
    metafile: true,
    entryPoints: [join(source, "main.tsx"), join(source, "main.css")],
    entryNames: "console",
    outdir: target,
    bundle: true,
    minify: true,
    format: "esm",
    target: "es2022",
  });
  for (const file of ["index.html", "icon.svg"]) copyFileSync(join(source, file), join(target, file));
  writeFileSync(join(target, "LICENSES.txt"), licences(metafile));
}

if (process.argv[1] === fileURLToPath(import.meta.url)) bundleConsole("dist");

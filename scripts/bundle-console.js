// Bundles the web console. The build calls this; run it alone to see a change to src/console at once.
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const root = fileURLToPath(new URL("..", import.meta.url));

/** Only development dependencies: the others come with their own licences. */
const BUNDLED_PACKAGES = ["preact", "uplot"];

/** `folder` takes the place of dist. */
export function bundleConsole(folder) {
  const [source, target] = [join(root, "src/console"), join(root, folder, "src/console")];
  // Loaded here, because the build imports this file before anything is installed.
  createRequire(import.meta.url)("esbuild").buildSync({
    entryPoints: [join(source, "main.tsx"), join(source, "main.css")],
    entryNames: "console",
    outdir: target,
    bundle: true,
    minify: true,
    format: "esm",
    target: "es2022",
  });
  for (const file of ["index.html", "icon.svg"]) copyFileSync(join(source, file), join(target, file));
  const licence = (name) => `${name}\n\n${readFileSync(join(root, "node_modules", name, "LICENSE"), "utf8")}`;
  writeFileSync(join(target, "LICENSES.txt"), BUNDLED_PACKAGES.map(licence).join("\n"));
}

if (process.argv[1] === fileURLToPath(import.meta.url)) bundleConsole("dist");

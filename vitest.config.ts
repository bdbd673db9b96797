import { dirname, join, relative, resolve } from "node:path";
import { defineConfig } from "vitest/config";
import { BaseSequencer, type TestSpecification } from "vitest/node";
import { isBuilt, root } from "./scripts/project.js";

/** While dist/ is current, tests import that. Node loads and runs it several times as fast as Vitest does the source. */
const builtProduct = {
  name: "built-product",
  enforce: "pre" as const,
  resolveId(specifier: string, importer?: string) {
    const path = importer && specifier.startsWith(".") ? relative(root, resolve(dirname(importer), specifier)) : "";
    return /^(src|gen)\//.test(path) && !path.startsWith("src/console/")
      ? join(root, "dist", path.replace(/\.ts$/, ".js"))
      : undefined;
  },
};

/** Folders of tests that need more than a build, and have a script each in package.json. */
const OWN_RUNS = ["package", "chaos", "release"];

/** The longest runs. Those that only compute lead, since CI installs the package beside them. */
const SLOW = ["simulation/", "fuzz/", "power-cut", "delivery/model", "rocketmq/cl", "crash/", "test/cluster/", "etcd"];

/** Without an earlier run's times, Vitest starts with the largest files. The slowest are small, and would end alone. */
class SlowFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    const rank = ({ moduleId }: TestSpecification) => {
      const at = SLOW.findIndex((part) => relative(root, moduleId).includes(part));
      return at < 0 ? SLOW.length : at;
    };
    return (await super.sort(files)).sort((a, b) => rank(a) - rank(b));
  }
}

export default defineConfig(({ mode }) => {
  // The package's tests install it from scratch, which takes a registry and minutes: `npm run test:package`.
  const installs = mode === "package";
  // Tests start real processes and sync real files, and must pass on a busy machine. The limit only catches hangs.
  const timeoutMs = installs ? 600_000 : 60_000;
  return {
    plugins: isBuilt() ? [builtProduct] : [],
    test: {
      server: { deps: { external: [/\/dist\/(src|gen)\//] } },
      include: OWN_RUNS.includes(mode)
        ? [`test/system/${mode}/*.test.ts`]
        : ["test/**/*.test.ts", `!test/system/{${OWN_RUNS.join()}}/**`],
      // Node parses every authority that it knows at each start if this is set. Only installing talks to a registry.
      env: installs ? {} : { NODE_EXTRA_CA_CERTS: "" },
      sequence: { sequencer: SlowFirst },
      testTimeout: timeoutMs,
      hookTimeout: timeoutMs,
      expect: { poll: { timeout: 30_000, interval: 25 } },
      // The default leaves one core idle, but these tests mostly wait for disks and sockets.
      maxWorkers: "100%",
    },
  };
});

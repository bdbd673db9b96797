import { defineConfig } from "vitest/config";

export default defineConfig(({ mode }) => {
  // The package's tests install it from scratch, which takes a registry and minutes: `npm run test:package`.
  const installs = mode === "package";
  // Tests start real processes and sync real files, and must pass on a busy machine. The limit only catches hangs.
  const timeoutMs = installs ? 600_000 : 60_000;
  return {
    test: {
      include:
        installs || mode === "chaos" ? [`test/${mode}/*.test.ts`] : ["test/**/*.test.ts", "!test/{package,chaos}/**"],
      testTimeout: timeoutMs,
      hookTimeout: timeoutMs,
      expect: { poll: { timeout: 30_000, interval: 25 } },
      // The default leaves one core idle, but these tests mostly wait for disks and sockets.
      maxWorkers: "100%",
    },
  };
});

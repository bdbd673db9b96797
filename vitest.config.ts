import { defineConfig } from "vitest/config";

export default defineConfig({
  test: {
    include: ["test/**/*.test.ts"],
    // Tests start real processes and sync real files, and must pass on a busy machine. The limits only catch hangs.
    testTimeout: 60_000,
    hookTimeout: 60_000,
    expect: { poll: { timeout: 30_000, interval: 25 } },
    // The default leaves one core idle, but these tests mostly wait for disks and sockets.
    maxWorkers: "100%",
  },
});

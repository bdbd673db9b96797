import { execFileSync } from "node:child_process";
import fs from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished } from "vitest";

/** A real file system that ends with the test, and another program that fills it. */
export function mountSmallDisk(mount: string, options: string) {
  execFileSync("mount", ["-t", "tmpfs", "-o", options, "tmpfs", mount]);
  onTestFinished(() => void execFileSync("umount", [mount]));
  const hog = join(mount, "hog");
  fs.mkdirSync(hog);
  const untilFull = (step: () => void) =>
    expect(() => {
      for (;;) step();
    }).toThrow(/ENOSPC/);
  let fileCount = 0;
  const data = join(mount, "data");
  return {
    data,
    fillUp: () => untilFull(() => fs.appendFileSync(join(hog, "bytes"), Buffer.alloc(2 ** 20))),
    takeInodes: () => untilFull(() => fs.writeFileSync(join(hog, String(fileCount++)), "")),
    free: () => fs.readdirSync(hog).forEach((name) => fs.rmSync(join(hog, name))),
    reserveBytes: () => fs.statSync(join(data, "reserve")).size,
  };
}

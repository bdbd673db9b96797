// Tries to lock a directory, prints how that went, and holds the lock until its input ends.
import type { GantryError } from "../../../../src/common/model/errors.js";
import { lockDirectory } from "../../../../src/engine/log/disk/directory-lock.js";

console.log(
  await lockDirectory(process.argv[2]!).then(
    () => "locked",
    (error) => (error as GantryError).code,
  ),
);
process.stdin.resume();

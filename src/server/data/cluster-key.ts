import { randomBytes } from "node:crypto";
import { open } from "node:fs/promises";
import { badFile, checkIsPath, type NamedFile, readKeyFile } from "../../common/rpc/server/tls/watched-files.js";

const KEYS_MAX = 8;

export function clusterKeyFile(path: string): NamedFile {
  return { flag: "--cluster-key", path };
}

/** One key a line. A node presents the first key and accepts them all, so that keys can be rotated while it runs. */
export function parseClusterKeys(file: NamedFile, text: string): string[] {
  const keys = text.split("\n").filter((line: string): boolean => line !== "" && !line.startsWith("#"));
  if (keys.length >= 1 && keys.length <= KEYS_MAX && keys.every((key: string) => /^[\w+/=.~-]{32,512}$/.test(key))) {
    return keys;
  }
  throw badFile(
    file,
    "is not a cluster key",
    `It holds 1 to ${KEYS_MAX} keys, one a line, each of 32 to 512 letters and digits. Make one with: openssl rand -hex 32`,
  );
}

/** The key to present to a server. */
export async function readClusterKey(path: string): Promise<string> {
  const file = clusterKeyFile(path);
  return parseClusterKeys(file, await readKeyFile(file))[0]!;
}

/** Writes a new key unless the file exists, and says whether it did. */
export async function createClusterKey(file: NamedFile): Promise<boolean> {
  checkIsPath(file);
  const handle = await open(file.path, "wx", 0o600).catch(({ code }: NodeJS.ErrnoException): undefined => {
    if (code === "EEXIST") return undefined;
    throw badFile(file, `does not exist, and cannot be made (${code})`, "Name a file in a folder that is writable.");
  });
  if (!handle) return false;
  try {
    await handle.writeFile(`${randomBytes(32).toString("hex")}\n`);
    await handle.sync();
  } finally {
    await handle.close();
  }
  return true;
}

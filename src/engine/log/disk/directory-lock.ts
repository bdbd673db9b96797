/**
 * Keeps two processes from using one data directory. The lock is `flock` on a file or, without the `flock` program, a
 * listening Unix socket. The kernel releases either when the process dies, so no lock is ever stale.
 */
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import fs from "node:fs";
import net from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { GantryError } from "../../../common/model/errors.js";
import { errorCode, isAbsent } from "./disk.js";
import { quotePath } from "./storage-errors.js";

export interface DirectoryLock {
  /** A child process that inherits it keeps the directory locked for as long as it lives. */
  readonly handle?: number | net.Server;
  release(): Promise<void>;
}

/** Never deleted, because another process could then lock a new file of the same name. */
const LOCK_FILE = "lock";
const SOCKET_NAME = /^lock-[0-9a-f]{8}\.sock$/;
/** The system silently truncates a longer socket path. */
const SOCKET_PATH_BYTES_MAX = 103;
/** A probe, or another process that is backing off, holds the lock for a moment. */
const ATTEMPTS = 3;

/** Windows cannot sync a directory, so a power cut could take a file of acknowledged messages with it. */
export function checkSystem(): void {
  if (process.platform !== "win32") return;
  throw new GantryError("DIRECTORY_UNUSABLE", "Gantry cannot keep a data directory safely on Windows.", {
    hint: "Run the server in WSL 2 or a container. The SDK and the client commands need neither.",
  });
}

/** Locks an existing directory until `release` or the end of this process, however it ends. */
export async function lockDirectory(path: string): Promise<DirectoryLock> {
  checkSystem();
  try {
    for (let attempt = 1; attempt <= ATTEMPTS; attempt++) {
      const lock = await tryLock(path);
      if (lock) return lock;
      if (attempt < ATTEMPTS) await sleep(10 + Math.random() * 60);
    }
  } catch (cause) {
    if (cause instanceof GantryError) throw cause;
    throw unusable(path, errorCode(cause) ?? String(cause), cause);
  }
  throw new GantryError("DIRECTORY_LOCKED", `Another Gantry process is using the data directory ${quotePath(path)}.`, {
    hint: "Stop it, or choose another directory with --data.",
  });
}

/** Whether a live process holds the lock. Creates and changes nothing. */
export async function isDirectoryLocked(path: string): Promise<boolean> {
  let descriptor: number | undefined;
  try {
    descriptor = fs.openSync(join(path, LOCK_FILE), "r");
    const outcome = await flock(descriptor, "-s");
    if (outcome === "unavailable") refuseIfFlagged(path, descriptor);
    return outcome === "held" || (await probeSockets(path)).live > 0;
  } catch (cause) {
    if (cause instanceof GantryError) throw cause;
    if (isAbsent(cause)) return false;
    throw unusable(path, errorCode(cause) ?? String(cause), cause);
  } finally {
    if (descriptor !== undefined) fs.closeSync(descriptor);
  }
}

function unusable(path: string, why: string, cause?: unknown): GantryError {
  return new GantryError("DIRECTORY_UNUSABLE", `Cannot lock the data directory ${quotePath(path)}: ${why}.`, {
    hint: "Check that it exists and that this user may write to it, or choose another with --data.",
    cause,
  });
}

/**
 * A process without `flock` cannot see a lock taken with it. So the holder also flags the file by making it one byte
 * long.
 */
function refuseIfFlagged(path: string, descriptor: number): void {
  if (fs.fstatSync(descriptor).size === 0) return;
  const reason = `The data directory ${quotePath(path)} may be in use: it was locked with flock, which cannot be run here.`;
  throw new GantryError("DIRECTORY_LOCKED", reason, {
    hint: `Install flock. Or, if you are sure that no server uses the directory, delete its file "${LOCK_FILE}".`,
  });
}

async function tryLock(path: string): Promise<DirectoryLock | undefined> {
  let descriptor: number | undefined = fs.openSync(join(path, LOCK_FILE), "a", 0o600);
  let flagged = false;
  const release = async (): Promise<void> => {
    const held = descriptor;
    descriptor = undefined;
    if (held === undefined) return;
    // If this fails, the flag stays, as it does after a crash.
    if (flagged) await promisify(fs.ftruncate)(held, 0).catch((): void => undefined);
    fs.closeSync(held);
  };
  let kept = false;
  try {
    const outcome = await flock(descriptor, "-x");
    if (outcome === "unavailable") return await trySocket(path, descriptor);
    if (outcome === "held") return undefined;
    // Flag before probing, because a process without flock listens before it checks the flag. A hole needs no disk
    // space.
    fs.ftruncateSync(descriptor, 1);
    flagged = true;
    kept = (await probeSockets(path)).live === 0;
    return kept ? { handle: descriptor, release } : undefined;
  } finally {
    if (!kept) await release();
  }
}

/** Node has no flock call. A lock that a child takes on our descriptor outlives the child, and dies with us. */
function flock(descriptor: number, mode: "-x" | "-s"): Promise<"taken" | "held" | "unavailable"> {
  return new Promise((resolve: (outcome: "taken" | "held" | "unavailable") => void): void => {
    const child = spawn("flock", [mode, "-n", "3"], { stdio: ["ignore", "ignore", "ignore", descriptor] });
    child.once("error", (): void => resolve("unavailable"));
    child.once("exit", (code: number | null): void =>
      resolve(code === 0 ? "taken" : code === 1 ? "held" : "unavailable"),
    );
  });
}

/** Each starter listens under a name of its own and only then looks for others, so two can never both win. */
async function trySocket(path: string, lockDescriptor: number): Promise<DirectoryLock | undefined> {
  const name = `lock-${randomBytes(4).toString("hex")}.sock`;
  const server = net.createServer((socket: net.Socket): void => void socket.destroy()).unref();
  try {
    await withAddress(
      path,
      name,
      (address: string): Promise<void> =>
        new Promise((resolve: () => void, reject: (error: Error) => void): void => {
          server.on("error", reject).listen(address, resolve);
        }),
    );
  } catch (caught) {
    if (errorCode(caught) === "EADDRINUSE") return undefined;
    throw caught;
  }
  const release = async (): Promise<void> => {
    await fs.promises.rm(join(path, name), { force: true });
    await new Promise((resolve: (outcome: unknown) => void): void => void server.close(resolve));
  };
  let won = false;
  try {
    refuseIfFlagged(path, lockDescriptor);
    const { live, dead } = await probeSockets(path, name);
    if (live > 0 || !fs.existsSync(join(path, name))) return undefined;
    for (const stale of dead) await fs.promises.rm(join(path, stale), { force: true });
    won = true;
    return { handle: server, release };
  } finally {
    if (!won) await release();
  }
}

async function probeSockets(path: string, except?: string): Promise<{ live: number; dead: string[] }> {
  const names = (await fs.promises.readdir(path)).filter(
    (name: string): boolean => SOCKET_NAME.test(name) && name !== except,
  );
  const dead: string[] = [];
  for (const name of names) if (!(await withAddress(path, name, answers))) dead.push(name);
  return { live: names.length - dead.length, dead };
}

function answers(address: string): Promise<boolean> {
  return new Promise((resolve: (live: boolean) => void): void => {
    const socket = net.connect(address, (): void => {
      socket.destroy();
      resolve(true);
    });
    socket.on("error", (error: Error): void => resolve(errorCode(error) !== "ECONNREFUSED" && !isAbsent(error)));
  });
}

async function withAddress<T>(path: string, name: string, use: (address: string) => Promise<T>): Promise<T> {
  const address = join(path, name);
  if (Buffer.byteLength(address) <= SOCKET_PATH_BYTES_MAX) return use(address);
  // A short link leads to the same socket.
  const link = `/tmp/gantry-${randomBytes(8).toString("hex")}`;
  await fs.promises.symlink(await fs.promises.realpath(path), link);
  try {
    return await use(join(link, name));
  } finally {
    await fs.promises.unlink(link);
  }
}

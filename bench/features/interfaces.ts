// The ways in, each with the client program that uses it.
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { build, LANGUAGES } from "../languages/programs.js";
import { install } from "../peers/install.js";
import type { Stage } from "../peers/servers/stage.js";
import type { Child } from "../processes.js";
import type { Endpoints } from "./setups.js";

export interface Interface {
  id: string;
  title: string;
  /** The features that it does not offer. */
  lacks?: string[];
  install?(cache: string): void;
  start(stage: Stage, server: Endpoints): Child;
}

function node(id: string, title: string, port: "grpc" | "http", lacks?: string[]): Interface {
  const program = fileURLToPath(new URL(`clients/${id}.js`, import.meta.url));
  return { id, title, lacks, start: (stage, server) => stage.nodeDriver([program, server[port], ...server.token]) };
}

/** The language's example, with another main program. */
function stubs(id: string, title: string, file: string, run: string): Interface {
  const language = LANGUAGES.find((one) => one.id === id)!;
  const swap = { main: language.swap!.main, load: file };
  return {
    id,
    title,
    install: (cache) => void build({ ...language, swap }, join(cache, "features"), "bench/features/clients"),
    start(stage, { grpc, token }) {
      const folder = join(stage.cache, "features/examples", id);
      return stage.start(["-c", `cd "$0" && exec ${run} "$@"`, folder, grpc, ...token], "sh");
    },
  };
}

export const GO: Interface = stubs("go", "Go stubs", "jobs.go", "./shop");

export const INTERFACES: Interface[] = [
  node("sdk", "SDK", "grpc"),
  GO,
  stubs("python", "Python stubs", "jobs.py", ".venv/bin/python jobs.py"),
  {
    id: "gateway",
    title: "Gateway, Java",
    lacks: ["send", "idempotent", "dead-letter", "read", "find"],
    install: (cache) => void install("rocketmq-grpc", cache),
    start: (stage, { gateway, accessKey }) => stage.javaDriver("rocketmq-grpc", ["GatewayJobs", gateway, ...accessKey]),
  },
  node("http", "HTTP, JSON", "http"),
  // The command has no stream of these: each would be a process of its own.
  node("command", "Command", "grpc", ["unary", "cancel", "transaction", "dead-letter", "find"]),
];

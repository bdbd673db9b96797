// Each fault begins when it is called, and returns what ends it.
import { CLIENT_HOST, CORES, type Machine, type Service } from "./machine.js";

export interface Scene {
  readonly victim: Machine;
  readonly others: readonly Machine[];
  /** Unique among the faults that are under way. */
  readonly id: string;
  /** How far clocks jump. Retries and check-backs that were planned under a fast clock wait that much longer. */
  readonly jumpSeconds: number;
  /** Tells the checker that the victim's clock is ahead, until the function that it returns is called. */
  allowEarly(): () => void;
}

type Heal = () => unknown;

async function kill(services: Service[]): Promise<Heal> {
  await Promise.all(services.map((service) => service.kill()));
  return () => Promise.all(services.map((service) => service.start()));
}

function freeze(services: Service[]): Heal {
  for (const service of services) service.freeze();
  return () => services.forEach((service) => service.thaw());
}

function cut(victim: Machine, from: readonly Machine[], id: string): Heal {
  const heals = [
    victim.deafenTo(
      from.map(({ host }) => host),
      id,
    ),
    ...from.map((machine) => machine.deafenTo([victim.host], id)),
  ];
  return () => heals.forEach((heal) => heal());
}

const WORKER_FAULTS: Record<string, (scene: Scene) => Heal> = {
  "kill a worker"({ victim }) {
    victim.broker.signalWorkers("SIGKILL", 1);
    return () => undefined;
  },
  "freeze a worker"({ victim }) {
    victim.broker.signalWorkers("SIGSTOP", 1);
    return () => victim.broker.thaw();
  },
  "freeze a supervisor"({ victim }) {
    victim.broker.process.signal("SIGSTOP");
    return () => victim.broker.thaw();
  },
};

export const FAULTS: Record<string, (scene: Scene) => Heal | Promise<Heal>> = {
  "kill a machine": ({ victim }) => kill(victim.services),
  "cut a machine off from the others": ({ victim, others, id }) => cut(victim, others, id),
  "freeze a broker": ({ victim }) => freeze([victim.broker]),
  "fill a disk"({ victim }) {
    victim.fillDisk();
    return () => victim.freeDisk();
  },
  "put a clock forward"({ victim, jumpSeconds, allowEarly }) {
    const endAllowance = allowEarly();
    victim.setClock(jumpSeconds);
    return () => {
      victim.setClock(0);
      endAllowance();
    };
  },
  "put a clock back"({ victim, jumpSeconds }) {
    victim.setClock(-jumpSeconds);
    return () => victim.setClock(0);
  },
  "kill a broker": ({ victim }) => kill([victim.broker]),
  "freeze a machine": ({ victim }) => freeze(victim.services),
  "cut one link": ({ victim, others, id }) => cut(victim, others.slice(0, 1), id),
  "make a machine deaf to the others": ({ victim, others, id }) =>
    victim.deafenTo(
      others.map(({ host }) => host),
      id,
    ),
  "cut a machine off from the clients": ({ victim, id }) => victim.deafenTo([CLIENT_HOST], id),
  async "stop a broker"({ victim }) {
    await victim.broker.process.end("SIGTERM");
    return () => victim.broker.start();
  },
  "kill every broker": ({ victim, others }) => kill([victim, ...others].map(({ broker }) => broker)),
  ...(CORES > 1 && WORKER_FAULTS),
};

/** These touch every machine's processes, so they take no second fault beside them. */
export const SOLITARY = ["kill every broker"];

// A system during a run. It starts when it is first needed, and again after a failure has left its state unknown.
import { Figures } from "../figures.js";
import { type Child, inTime, Timeout, withDirectory } from "../processes.js";
import { Driver } from "./driver.js";
import type { Cell, Results, SystemResult } from "./results.js";
import { fill, measureCeilingRound, measureRound, sum } from "./rounds.js";
import { type Running, type Server, Stage } from "./servers/stage.js";
import type { System } from "./systems.js";
import type { Workload } from "./workloads.js";

const WARM_UP_ROUND_MS = 500;

/** A server, which several systems may share. */
export class Host {
  running: Running | undefined;
  private readonly own: Figures = new Figures();
  private end: () => Promise<void> = () => Promise.resolve();

  constructor(
    private readonly server: Server,
    private readonly cache: string,
    private readonly run: Pick<Results, "releaseRoot" | "profiles">,
  ) {}

  async start(): Promise<Running> {
    return (this.running ??= await new Promise<Running>((started, failed) => {
      const whole = withDirectory(async (directory: string) => {
        const stage = new Stage(this.cache, directory, this.run.releaseRoot, this.run.profiles);
        const use = (running: Running): Promise<void> =>
          new Promise((done) => {
            this.own.add("start-up", (performance.now() - stage.startedMs) / 1000, "s");
            this.own.add("idle memory", this.total(running, "residentMiB"), "MiB");
            // A client must not outlive its server, or it would hold up the server's end.
            this.end = (): Promise<void> =>
              stage
                .end()
                .then(done)
                .then(() => whole);
            started(running);
          });
        await this.server(stage, use).finally(() => stage.end());
      }).catch(failed);
    }));
  }

  async stop(): Promise<void> {
    this.running = undefined;
    await this.end();
  }

  figures(): SystemResult["figures"] {
    const now = new Figures();
    if (this.running) {
      now.add("peak memory", this.total(this.running, "peakResidentMiB"), "MiB");
      now.add("memory at the end, without mapped files", this.total(this.running, "anonymousMiB"), "MiB");
    }
    return [...this.own.summarize(), ...now.summarize()];
  }

  private total({ brokers }: Running, read: "residentMiB" | "peakResidentMiB" | "anonymousMiB"): number {
    return sum(brokers, (broker) => broker[read]());
  }
}

export class Entrant {
  private session: { running: Running; driver: Driver } | undefined;
  private figures: Figures = new Figures();
  private problem: Cell["problem"];
  private topics: number = 0;

  constructor(
    readonly system: System,
    readonly host: Host | undefined,
    private readonly warmUpWith: Workload[],
    /** Shortens every round. */
    private readonly scale: number,
  ) {}

  /** The processes whose work could spill into another system's turn. */
  get processes(): Child[] {
    return this.session ? [...this.session.running.brokers, this.session.driver.process] : [];
  }

  async begin(workload: Workload): Promise<void> {
    [this.figures, this.problem] = [new Figures(), undefined];
    await this.attempt(async () => {
      if (!this.host) return;
      const running = await this.host.start();
      if (this.session?.running !== running) {
        this.session = { running, driver: new Driver(running.startDriver(this.system.client)) };
        await this.warmUp();
      }
      await this.open(workload);
      if (workload.kind === "replay" && running.canReplay) await fill(this.session.driver, workload, this.scale);
    });
  }

  round(workload: Workload, share: number, isKept: boolean): Promise<void> {
    return this.attempt(() => this.measure(workload, share, isKept ? this.figures : new Figures()));
  }

  async finish(): Promise<Cell> {
    await this.attempt(async () => this.session?.driver.close());
    if (this.problem || this.system.isFresh) {
      await this.host?.stop();
      this.session = undefined;
    }
    return this.problem ? { figures: [], problem: this.problem } : { figures: this.figures.summarize() };
  }

  /** Short rounds, for an equal time each, so that a JIT compiler has seen their paths. */
  private async warmUp(): Promise<void> {
    for (const workload of this.warmUpWith) {
      const untilMs = performance.now() + (this.system.warmUpSeconds * 1000 * this.scale) / this.warmUpWith.length;
      await this.open(workload);
      do await this.measure(workload, WARM_UP_ROUND_MS / workload.ms, new Figures());
      while (performance.now() < untilMs);
      await this.session?.driver.close();
    }
  }

  private async open(workload: Workload): Promise<void> {
    const topic = `${this.system.id}-t${this.topics++}`;
    const settings = { ...workload.settings, ...this.system.settings, topic };
    if (settings.idempotencyKeys) settings.idempotencyKeys = Math.ceil(settings.idempotencyKeys * this.scale);
    await this.session?.running.createTopic?.(settings);
    await this.session?.driver.setUp("open", settings);
  }

  private measure(workload: Workload, share: number, figures: Figures): Promise<void> {
    if (!this.session) return measureCeilingRound(workload, share * this.scale, figures);
    return measureRound(this.session.driver, this.session.running, workload, share * this.scale, figures);
  }

  /** A failure costs only this system's cell. */
  private async attempt(work: () => Promise<void>): Promise<void> {
    if (this.problem) return;
    await inTime(work()).catch((error: unknown) => {
      const reason = (error instanceof Error ? error.message : String(error)).slice(0, 1000);
      this.problem = { kind: error instanceof Timeout ? "timed out" : "failed", reason };
    });
  }
}

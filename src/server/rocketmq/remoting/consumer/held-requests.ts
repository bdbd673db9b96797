/** The pulls and pops that wait for messages. They are bounded for the port, and answered when it closes. */
import { GantryError } from "../../../../common/model/errors.js";
import { LIMITS } from "../../../../common/model/limits.js";
import type { Answer } from "../service.js";
import { Allowance } from "./context.js";

export class HeldRequests {
  private readonly allowance: Allowance = new Allowance(LIMITS.heldPulls, "pulls waiting");
  private readonly rejects: Set<(error: GantryError) => void> = new Set();

  run(work: () => Promise<Answer>): Promise<Answer> {
    this.allowance.take();
    return new Promise((resolve, reject): void => {
      const release = (): void => {
        this.rejects.delete(reject);
        this.allowance.add(-1);
      };
      const answer = work();
      this.rejects.add(reject);
      answer.then(resolve, reject);
      answer.then(release, release);
    });
  }

  close(): void {
    const error = new GantryError("UNAVAILABLE", "The server is shutting down.", { retryable: true });
    for (const reject of this.rejects) reject(error);
  }
}

/**
 * Keeps a link to the active name server. Without one it registers at every name server at once, so that a frozen
 * one delays nothing, and keeps the first that begins to list the metadata.
 */
import type { MessageInitShape } from "@bufbuild/protobuf";
import {
  type RegistrationSchema,
  Registry,
  type SessionRequestSchema,
  type SessionResponse,
} from "../../../../gen/gantry/peer/v1/registry_pb.js";
import { HEARTBEAT_TICKS, SILENCE_TICKS } from "../../../common/model/cluster/cluster-timing.js";
import { GantryError } from "../../../common/model/errors.js";
import type { Link, Network } from "../../../common/model/cluster/network.js";

/** The wait after a refusal, which is unlikely to end by itself. */
const REFUSAL_BACKOFF_TICKS = 10;

export type SessionLink = Link<typeof SessionRequestSchema>;

export interface SearchOwner {
  addresses(): readonly string[];
  registration(): MessageInitShape<typeof RegistrationSchema>;
  receive(response: SessionResponse, link: SessionLink): void;
  /** `wasFound` is true if an open session ended, and false if an attempt to register failed. */
  failed(address: string, error: GantryError, wasFound: boolean): void;
}

export function isRefusal({ retryable, outcomeUnknown, code }: GantryError): boolean {
  return !retryable && !outcomeUnknown && code !== "UNAVAILABLE" && code !== "CANCELLED";
}

export class NameServerSearch {
  found: { readonly address: string; readonly link: SessionLink } | undefined;
  private readonly tries: Map<string, { link: SessionLink; silentTicks: number }> = new Map();
  /** The ticks until an address is dialled again. */
  private readonly backoffTicks: Map<string, number> = new Map();
  private search: number = 1;

  constructor(
    private readonly network: Network,
    private readonly owner: SearchOwner,
  ) {}

  get links(): SessionLink[] {
    return [...this.tries.values()].map(({ link }): SessionLink => link);
  }

  dial(): void {
    const due = this.found
      ? []
      : this.owner.addresses().filter((one) => !this.tries.has(one) && !this.backoffTicks.has(one));
    for (const address of due) {
      const link = this.network.dial(address, Registry.method.session, {
        message: (response: SessionResponse): void => this.receive(address, response),
        closed: (error: GantryError): void => this.lose(address, error),
      });
      this.tries.set(address, { link, silentTicks: 0 });
      const value = { ...this.owner.registration(), search: this.search, dialled: address };
      link.send({ step: { case: "registration", value } });
    }
  }

  tick(): void {
    for (const [address, one] of [...this.tries]) {
      if (++one.silentTicks < SILENCE_TICKS) continue;
      this.lose(address, new GantryError("UNAVAILABLE", "It has been silent for too long.", { retryable: true }));
    }
    for (const [address, ticks] of this.backoffTicks) {
      if (ticks > 1) this.backoffTicks.set(address, ticks - 1);
      else this.backoffTicks.delete(address);
    }
  }

  close(): void {
    this.found = undefined;
    for (const address of [...this.tries.keys()]) this.closeLink(address);
  }

  private receive(address: string, response: SessionResponse): void {
    const one = this.tries.get(address)!;
    one.silentTicks = 0;
    if (!this.found && response.step.case === "listing") {
      this.found = { address, link: one.link };
      this.search++;
      this.backoffTicks.clear();
      for (const other of [...this.tries.keys()]) if (other !== address) this.closeLink(other);
    }
    this.owner.receive(response, one.link);
  }

  private lose(address: string, error: GantryError): void {
    const wasFound = this.found?.address === address;
    this.closeLink(address);
    if (wasFound) this.found = undefined;
    if (isRefusal(error)) this.backoffTicks.set(address, REFUSAL_BACKOFF_TICKS);
    else if (error.code === "NOT_LEADER") this.backoffTicks.set(address, HEARTBEAT_TICKS);
    this.owner.failed(address, error, wasFound);
  }

  private closeLink(address: string): void {
    this.tries.get(address)?.link.close();
    this.tries.delete(address);
  }
}

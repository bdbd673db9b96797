import {
  Health,
  type HealthCheckRequest,
  type HealthCheckResponseSchema,
  HealthCheckResponse_ServingStatus as ServingStatus,
} from "../../../../gen/grpc/health/v1/health_pb.js";
import { GantryError, quote } from "../../model/errors.js";
import type { ServerStream } from "./server-stream.js";
import { implement, type ServiceImplementation } from "./service.js";

export interface HealthSource {
  readonly serving: boolean;
  /** Calls `changed` whenever `serving` may have changed. Returns the function that ends the watch. */
  watch(changed: () => void): () => void;
}

/** The standard health service. The whole server and each of `services` share one status. */
export function healthService(source: HealthSource, services: readonly ServiceImplementation[]): ServiceImplementation {
  const names = new Set(["", ...services.map(({ service }: ServiceImplementation): string => service.typeName)]);
  const statusOf = (service: string): ServingStatus => {
    if (!names.has(service)) return ServingStatus.SERVICE_UNKNOWN;
    return source.serving ? ServingStatus.SERVING : ServingStatus.NOT_SERVING;
  };
  return implement(Health, {
    check({ service }: HealthCheckRequest): { status: ServingStatus } {
      if (names.has(service)) return { status: statusOf(service) };
      // The protocol asks for the status NOT_FOUND.
      throw new GantryError("BROKER_NOT_FOUND", `This server has no service ${quote(service)}.`, {
        hint: "Leave the name out to check the whole server.",
      });
    },
    watch({ service }: HealthCheckRequest, stream: ServerStream<typeof HealthCheckResponseSchema>): void {
      let sent: ServingStatus | undefined;
      const report = (status: ServingStatus): void => {
        if (status !== sent) stream.send({ status });
        sent = status;
      };
      report(statusOf(service));
      stream.onClose(source.watch((): void => report(statusOf(service))));
      stream.onShutdown = (error: GantryError): void => {
        if (names.has(service)) report(ServingStatus.NOT_SERVING);
        stream.end(error);
      };
    },
  });
}

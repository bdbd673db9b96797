/** The two ports for RocketMQ's clients. Only a server that has one loads its code. */
import type { Logger } from "../../common/util/logger.js";
import type { PortLimits } from "../../common/rpc/server/limits/admission.js";
import type { Bind, Listener } from "../../common/rpc/server/listener.js";
import type { Options } from "../config/config-settings.js";
import type { RemotingMeasures } from "../http/metrics.js";
import type { PortOptions } from "../rocketmq/port-options.js";
import type { Security } from "./security.js";

type Settings = Options<"rocketmq" | "rocketmqRemoting" | "rocketmqRemotingAdvertise" | "rocketmqIgnoreNamespaces"> & {
  portLimits?: Partial<PortLimits> | undefined;
};

interface Front {
  close(): Promise<void>;
  measure?(): RemotingMeasures;
}

export interface RocketMqPort extends Pick<Listener, "address" | "close"> {
  serve(parts: Pick<PortOptions, "api" | "directory" | "clock">): Front;
}

export class RocketMqPorts {
  /** For the gRPC clients. */
  gateway: RocketMqPort | undefined;
  /** For the classic clients. */
  remoting: RocketMqPort | undefined;

  constructor(
    private readonly settings: Settings,
    private readonly security: Security,
    private readonly logger: Logger,
  ) {}

  async bind(bind: Bind): Promise<void> {
    const { rocketmq, rocketmqRemoting, rocketmqRemotingAdvertise, portLimits: limits } = this.settings;
    if (rocketmq) {
      const { serveGateway } = await import("../rocketmq/grpc/gateway.js");
      this.gateway = await this.bindOne(bind, rocketmq, "--rocketmq", (port) => ({ close: serveGateway(port) }));
    }
    if (rocketmqRemoting) {
      const { RemotingFront } = await import("../rocketmq/remoting/front.js");
      const advertised = rocketmqRemotingAdvertise || undefined;
      const open = (port: PortOptions): Front => new RemotingFront({ ...port, advertised, limits });
      this.remoting = await this.bindOne(bind, rocketmqRemoting, "--rocketmq-remoting", open);
    }
  }

  close(): void {
    this.gateway?.close();
    this.remoting?.close();
  }

  private async bindOne(
    bind: Bind,
    address: string,
    flag: string,
    open: (port: PortOptions) => Front,
  ): Promise<RocketMqPort> {
    const { security, logger, settings } = this;
    security.checkListener(flag, address);
    const { Namespaces } = await import("../rocketmq/namespaces.js");
    const listener = await bind(address, flag);
    return {
      address: listener.address,
      close: (): void => listener.close(),
      serve: (parts) => {
        const { access, tls } = security;
        const namespaces = new Namespaces(parts.directory, access, settings.rocketmqIgnoreNamespaces ?? []);
        return open({ ...parts, listener, access, namespaces, tls, logger });
      },
    };
  }
}

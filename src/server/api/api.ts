import type { DescService } from "@bufbuild/protobuf";
import type { PrincipalRecord } from "../../../gen/gantry/store/v1/principals_pb.js";
import { Access } from "../../../gen/gantry/v1/access_pb.js";
import { Admin } from "../../../gen/gantry/v1/admin_pb.js";
import { NameServer } from "../../../gen/gantry/v1/name_server_pb.js";
import { effectOf } from "../../common/model/method-rules.js";
import type { Clock } from "../../common/util/clock.js";
import { Audit } from "./access/audit.js";
import { authorize, type Operation, type Operations } from "./access/authorize.js";
import { ClusterApi } from "./cluster/cluster-api.js";
import { ClusterChangeApi } from "./cluster/cluster-change-api.js";
import { ConsumerApi } from "./consumer/consumer-api.js";
import { EmitApi } from "./consumer/emit-api.js";
import type { ApiContext } from "./context.js";
import { DiagnosisApi } from "./diagnosis/diagnosis-api.js";
import { TransactionApi } from "./admin/transaction-api.js";
import { FailureApi } from "./admin/failure-api.js";
import { GroupApi } from "./admin/group-api.js";
import { ImportApi } from "./admin/import-api.js";
import { LookupApi } from "./admin/lookup-api.js";
import { OffsetApi } from "./consumer/offset-api.js";
import { PollApi } from "./consumer/poll-api.js";
import { PrincipalApi } from "./access/principal-api.js";
import { ProducerApi } from "./producer/producer-api.js";
import { Quotas } from "./producer/quotas.js";
import { RequestApi } from "./producer/request-api.js";
import { Resolver } from "./resolver.js";
import { TopicApi } from "./admin/topic-api.js";

/** Every operation, for every front. Each takes the principal on whose behalf it runs, and validates its request. */
export interface Api {
  readonly producer: ProducerApi;
  readonly requests: RequestApi;
  readonly consumer: ConsumerApi;
  readonly emits: EmitApi;
  readonly polls: PollApi;
  readonly offsets: OffsetApi;
  readonly admin: Operations<typeof Admin>;
  readonly cluster: Operations<typeof NameServer> & Pick<ClusterApi, "watchCluster">;
  readonly principals: Operations<typeof Access>;
  /** For the metrics page, whose front checks the caller's right. */
  readonly diagnosis: Pick<DiagnosisApi, "recent">;
  /** A front checks the quota before each send, since only the front can slow the sender down. */
  readonly quotas: Quotas;
}

/** An object's methods, bound to it, so that several objects can be spread into one service. */
function methodsOf<Owner extends object>(owner: Owner): Pick<Owner, keyof Owner> {
  const names = Object.getOwnPropertyNames(Object.getPrototypeOf(owner)) as (keyof Owner)[];
  return Object.fromEntries(names.map((name) => [name, (owner[name] as () => unknown).bind(owner)])) as Owner;
}

/** Calls `changed` after each call that may have changed something, which includes calls that fail. */
function notingChanges<Service extends DescService>(
  service: Service,
  operations: Operations<Service>,
  changed: () => void,
): Operations<Service> {
  const byName: Record<string, Operation> = { ...(operations as Record<string, Operation>) };
  for (const method of service.methods) {
    const run = byName[method.localName]!;
    byName[method.localName] = async (principal, request) => {
      try {
        return await run(principal, request);
      } finally {
        if (effectOf(method, request) !== "read") changed();
      }
    };
  }
  return byName as Operations<Service>;
}

export function createApi(
  options: Omit<ApiContext, "resolver"> & { autoCreateTopics: boolean; transportClock?: Clock },
): Api {
  const audit = new Audit(options.logger, options.access.enforced);
  const resolver = new Resolver(options.directory, options.access, options.autoCreateTopics, options.logger, audit);
  const context = { ...options, resolver };
  const { access, directory, transportClock = options.clock } = options;
  const quotaOf = (name: string): PrincipalRecord["quota"] =>
    access.enforced ? directory.principals.records.get(name)?.quota : undefined;
  const diagnosis = new DiagnosisApi(context, transportClock);
  const admin = {
    ...methodsOf(new TopicApi(context)),
    ...methodsOf(new GroupApi(context)),
    ...methodsOf(new FailureApi(context)),
    ...methodsOf(new LookupApi(context)),
    ...methodsOf(new ImportApi(context)),
    ...methodsOf(new TransactionApi(context)),
    ...methodsOf(diagnosis),
  };
  const cluster = { ...methodsOf(new ClusterApi(context)), ...methodsOf(new ClusterChangeApi(context)) };
  const changed = (): void => diagnosis.noteChange();
  const quotas = new Quotas(quotaOf, transportClock);
  const producer = new ProducerApi(context);
  return {
    // The next six check rights themselves, because a call often names its topics only inside its messages or leases.
    producer,
    requests: new RequestApi(context, producer, transportClock),
    consumer: new ConsumerApi(context),
    emits: new EmitApi(context, quotas),
    polls: new PollApi(context),
    offsets: new OffsetApi(context),
    admin: authorize(Admin, notingChanges(Admin, admin, changed), access, audit),
    cluster: {
      ...authorize(NameServer, notingChanges(NameServer, cluster, changed), access, audit),
      watchCluster: cluster.watchCluster,
    },
    principals: authorize(Access, methodsOf(new PrincipalApi(context)), access, audit),
    diagnosis,
    quotas,
  };
}

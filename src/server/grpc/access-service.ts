import { Access } from "../../../gen/gantry/v1/access_pb.js";
import type { Principal } from "../api/access/access.js";
import type { PrincipalApi } from "../api/access/principal-api.js";
import type { CallInfo } from "../../common/rpc/server/server-stream.js";
import { implement, type ServiceImplementation } from "../../common/rpc/server/service.js";

export function accessService(api: PrincipalApi, identify: (call: CallInfo) => Principal): ServiceImplementation {
  return implement(Access, {
    createPrincipal: (request, call) => api.create(identify(call), request),
    listPrincipals: (request, call) => api.list(identify(call), request),
    describePrincipal: (request, call) => api.describe(identify(call), request),
    updatePrincipal: (request, call) => api.update(identify(call), request),
    deletePrincipal: (request, call) => api.delete(identify(call), request),
    createCredential: (request, call) => api.createCredential(identify(call), request),
    revokeCredential: (request, call) => api.revokeCredential(identify(call), request),
    whoAmI: (_, call) => api.whoAmI(identify(call)),
  });
}

import { invalidField } from "../../api/checks.js";
import { adminService } from "./admin/admin-service.js";
import { consumerService } from "./consumer/service.js";
import { nameServerService } from "./name-server.js";
import { producerService } from "./producer/producer-service.js";
import type { Request } from "./request.js";
import type { Answer, FrontContext, Service } from "./service.js";
import { REQUEST } from "./wire/codes.js";

const CLIENT_ID_CHARACTERS_MAX = 1024;

/** One heartbeat speaks for all of a client's producers and consumers, so every service hears it. */
function heartbeatService(services: readonly Service[]): Service {
  const tellAll = async (tell: (service: Service) => void | Promise<void>): Promise<Answer> => {
    await Promise.all(services.map(async (service) => tell(service)));
    return {};
  };
  const heartbeat = (request: Request): Promise<Answer> => {
    const data = request.json();
    const { clientID } = data;
    if (typeof clientID !== "string" || clientID === "" || clientID.length > CLIENT_ID_CHARACTERS_MAX) {
      throw invalidField("clientID", "it is missing or too long", `Use 1 to ${CLIENT_ID_CHARACTERS_MAX} characters.`);
    }
    return tellAll((service) => service.heartbeat?.(request, clientID, data));
  };
  const unregister = (request: Request): Promise<Answer> => tellAll((service) => service.unregister?.(request));
  return { handlers: { [REQUEST.heartbeat]: heartbeat, [REQUEST.unregister]: unregister } };
}

/** Every part of the front. No two have a handler for the same code. */
export function createServices(context: FrontContext): Service[] {
  const services: Service[] = [];
  services.push(nameServerService(context));
  services.push(consumerService(context));
  services.push(producerService(context, services));
  services.push(adminService(context));
  return [...services, heartbeatService(services)];
}

// The most that grpc-js allows for unary calls: it answers `Send` with one empty result, and reads nothing.
import { type sendUnaryData, Server, ServerCredentials } from "@grpc/grpc-js";
import { raw } from "../ceiling/service.js";

const ONE_RESULT = Buffer.from([0x0a, 0]);

const server = new Server();
const answer = (_: unknown, respond: sendUnaryData<Buffer>): void => respond(null, ONE_RESULT);
server.register("/gantry.v1.Producer/Send", answer, raw, raw, "unary");
server.bindAsync("127.0.0.1:0", ServerCredentials.createInsecure(), (error: Error | null, port: number) => {
  if (error) throw error;
  console.log(`listening on 127.0.0.1:${port}`);
});

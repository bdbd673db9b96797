import { makeReady } from "./project.js";

await makeReady();

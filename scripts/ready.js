import { makeReady } from "./project.js";

makeReady();

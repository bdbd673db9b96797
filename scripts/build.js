// Compiles src/ and gen/ into dist/. With --fast it checks no types, and does nothing if dist/ is current.
import { build, isBuilt } from "./project.js";

const fast = process.argv.includes("--fast");
if (!fast || !isBuilt()) await build({ checkTypes: !fast });

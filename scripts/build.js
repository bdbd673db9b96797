// Compiles src/ and gen/ into dist/. With --no-check it is quicker, and builds in spite of type errors.
import { build } from "./project.js";

build({ checkTypes: !process.argv.includes("--no-check") });

import { it } from "vitest";
import { connect } from "../../src/client/index.js";
import { SLOW } from "./process-cluster.js";
import { rebalanceUnderLoad } from "./rebalance-trial.js";

it("rebalances a topic in use, through a kill, with every key in order", SLOW, () => rebalanceUnderLoad(connect));

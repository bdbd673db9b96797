// Installs, from Debian's packages, the programs that tests need and that are missing. It needs root, or sudo.
import { spawnSync } from "node:child_process";

/** By program. */
const PACKAGES = {
  chromium: "chromium",
  etcd: "etcd-server",
  etcdctl: "etcd-client",
  faketime: "faketime",
  go: "golang-go",
  ip: "iproute2",
  javac: "default-jdk-headless",
  mvn: "maven",
  nft: "nftables",
  nginx: "nginx-light",
  openssl: "openssl",
  promtool: "prometheus",
  python3: "python3-venv",
  "systemd-analyze": "systemd",
};

const env = { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:/sbin` };
const isPresent = (program) => spawnSync("sh", ["-c", `command -v ${program}`], { env }).status === 0;

function apt(...args) {
  const command = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "Acquire::Retries=3", ...args];
  const [program, ...rest] = process.getuid() === 0 ? command : ["sudo", ...command];
  const { status } = spawnSync(program, rest, { env, stdio: ["ignore", "ignore", "inherit"] });
  if (status !== 0) process.exit(status ?? 1);
}

const missing = Object.keys(PACKAGES).filter((program) => !isPresent(program));
if (missing.length > 0) {
  console.log(`Installing ${missing.join(", ")}`);
  apt("update");
  apt("install", "--yes", "--no-install-recommends", ...missing.map((program) => PACKAGES[program]));
}

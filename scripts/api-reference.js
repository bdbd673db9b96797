// Writes docs/api.md from the comments and options in proto/gantry/v1. A test fails while the page is out of date.
import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { createFileRegistry, fromBinary, getOption, hasOption, ScalarType } from "@bufbuild/protobuf";
import { nestedTypes } from "@bufbuild/protobuf/reflect";
import { FileDescriptorSetSchema } from "@bufbuild/protobuf/wkt";
import { format, resolveConfig } from "prettier";
import { root } from "./project.js";

const PACKAGE = "gantry.v1";
const PAGE = join(root, "docs/api.md");
/** A declaration's place in its parent, by the field numbers of descriptor.proto. */
const LISTS = { message: { file: 4, message: 3 }, enum: { file: 5, message: 4 }, service: { file: 6 } };
const MEMBERS = 2;
const ONEOFS = 8;

const INTRODUCTION = `# API reference

Every call and field of \`${PACKAGE}\`, generated from the protos by \`npm run generate\`. [gRPC](grpc.md) explains how
the calls work together, and [Error codes](errors.md) how they fail.`;

function loadRegistry() {
  const buf = createRequire(import.meta.url).resolve("@bufbuild/buf/bin/buf");
  const image = execFileSync(buf, ["build", "--path", "proto/gantry/v1", "--output", "-"], {
    cwd: root,
    maxBuffer: 2 ** 26,
  });
  return createFileRegistry(fromBinary(FileDescriptorSetSchema, image));
}

function pathOf(desc) {
  const { kind, parent, file, proto } = desc;
  if (kind === "field") return [...pathOf(parent), MEMBERS, parent.proto.field.indexOf(proto)];
  if (kind === "oneof") return [...pathOf(parent), ONEOFS, parent.proto.oneofDecl.indexOf(proto)];
  if (kind === "rpc") return [...pathOf(parent), MEMBERS, parent.proto.method.indexOf(proto)];
  if (kind === "enum_value") return [...pathOf(parent), MEMBERS, parent.proto.value.indexOf(proto)];
  const list = { message: parent ? "nestedType" : "messageType", enum: "enumType", service: "service" }[kind];
  const place = [LISTS[kind][parent ? "message" : "file"], (parent ?? file).proto[list].indexOf(proto)];
  return parent ? [...pathOf(parent), ...place] : place;
}

function commentOf(desc) {
  const path = pathOf(desc).join();
  const { location } = (desc.file ?? desc.parent.file).proto.sourceCodeInfo;
  const { leadingComments, trailingComments } = location.find((each) => each.path.join() === path);
  const text = (leadingComments + trailingComments).replace(/^ /gm, "").trim();
  // Outside code, Markdown would take these for markup.
  return text.replace(/`[^`]*`|[<*]/g, (found) => (found.length > 1 ? found : `\\${found}`));
}

const nameOf = ({ typeName }) => typeName.slice(PACKAGE.length + 1);
const linkTo = (type) => `[${nameOf(type)}](#${nameOf(type).toLowerCase().replaceAll(".", "")})`;
const scalarName = (scalar) => ScalarType[scalar].toLowerCase();
const item = (head, ...texts) =>
  `- ${[head, ...texts]
    .filter(Boolean)
    .join(" ")
    .replace(/\n(?=.)/g, "\n  ")}`;

function typeOf(field) {
  const type = field.message ?? field.enum;
  const name = type ? linkTo(type) : scalarName(field.scalar);
  if (field.fieldKind === "map") return `map from ${scalarName(field.mapKey)} to ${name}`;
  if (field.oneof) return `${name}, one of \`${field.oneof.name}\``;
  return `${field.fieldKind === "list" ? "repeated " : field.proto.proto3Optional ? "optional " : ""}${name}`;
}

function describeField(field, registry) {
  const setting = registry.getExtension(`${PACKAGE}.setting`);
  const help =
    hasOption(field, setting) && getOption(field, setting).help.replace(/^./, (first) => first.toUpperCase());
  const head = `\`${field.name}\` = ${field.number}, ${typeOf(field)}.`;
  const summary = help && `${help.replace(/\.?$/, ".")} See [Settings](settings.md).`;
  return item(head, field.deprecated && "Deprecated.", commentOf(field), summary);
}

function describeMethod(method, registry) {
  const { clientStreaming, serverStreaming } = method.proto;
  const side = (type, isStream) => `${isStream ? "a stream of " : ""}${linkTo(type)}`;
  const option = registry.getExtension(`${PACKAGE}.rule`);
  const rule = getOption(method, option);
  const facts = option.message.fields
    .filter((field) => field.enum && rule[field.localName] !== 0)
    .map((field) => `${linkTo(field.enum)}: \`${field.enum.value[rule[field.localName]].name}\`.`);
  return [
    `### ${method.parent.name}/${method.name}`,
    [
      `Takes ${side(method.input, clientStreaming)}, and returns ${side(method.output, serverStreaming)}.`,
      ...facts,
    ].join("\n"),
    commentOf(method),
  ];
}

function describeType(type, registry) {
  const items =
    type.kind === "enum"
      ? type.values.map((value) => item(`\`${value.name}\` = ${value.number}.`, commentOf(value)))
      : type.fields.map((field) => describeField(field, registry));
  const oneofs = (type.oneofs ?? []).filter(commentOf).map((oneof) => `\`${oneof.name}\`: ${commentOf(oneof)}`);
  return [`### ${nameOf(type)}`, commentOf(type), ...oneofs, items.join("\n") || "It has no fields."];
}

export async function apiReference() {
  const registry = loadRegistry();
  const files = [...registry.files].filter(({ proto }) => proto.package === PACKAGE);
  const byName = (a, b) => (a.typeName < b.typeName ? -1 : 1);
  const services = files.flatMap((file) => file.services).sort(byName);
  const types = files.flatMap((file) => [...nestedTypes(file)]).sort(byName);
  const section = (title, kind) => [
    `## ${title}`,
    ...types.filter((type) => type.kind === kind).flatMap((type) => describeType(type, registry)),
  ];
  const paragraphs = [
    INTRODUCTION,
    services.map(({ name }) => `- [${name}](#the-${name.toLowerCase()}-service)`).join("\n"),
    ...services.flatMap((service) => [
      `## The ${service.name} service`,
      commentOf(service),
      ...service.methods.flatMap((method) => describeMethod(method, registry)),
    ]),
    ...section("Messages", "message"),
    ...section("Enums", "enum"),
  ];
  return format(paragraphs.filter(Boolean).join("\n\n"), { ...(await resolveConfig(PAGE)), filepath: PAGE });
}

if (process.argv[1] === fileURLToPath(import.meta.url)) writeFileSync(PAGE, await apiReference());

# For the Compose file and the Kubernetes manifests. etcd's own image has no folder that user 1000 may write to.
ARG ETCD_VERSION=v3.6.18
FROM gcr.io/etcd-development/etcd:${ETCD_VERSION} AS etcd-release
FROM debian:bookworm-slim AS etcd
COPY --from=etcd-release /usr/local/bin/etcd /usr/local/bin/etcdctl /usr/local/bin/
RUN install -d -o 1000 -g 1000 -m 700 /data
USER 1000
ENTRYPOINT ["etcd"]

FROM node:24-bookworm-slim AS build
WORKDIR /build
COPY . .
RUN npm ci --ignore-scripts && npm run build:fast && npm prune --ignore-scripts --omit=dev

FROM node:24-bookworm-slim AS gantry
WORKDIR /opt/gantry
COPY --from=build /build/package.json ./package.json
COPY --from=build /build/node_modules ./node_modules
COPY --from=build /build/dist ./dist
RUN ln -s /opt/gantry/dist/src/cli/gantry.cjs /usr/local/bin/gantry && install -d -o 1000 -g 1000 -m 700 /data
USER 1000
ENV GANTRY_DATA=/data/gantry GANTRY_LISTEN=0.0.0.0:7440
VOLUME /data
EXPOSE 7440 7441
HEALTHCHECK CMD ["node", "-e", "require('net').connect(7441, '127.0.0.1', () => process.exit())"]
ENTRYPOINT ["gantry"]
CMD ["serve", "--cluster-key", "/data/gantry.key", "--tls-dir", "/data/tls"]

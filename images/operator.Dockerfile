# From the repository's root: docker build -f images/operator.Dockerfile .
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
# Cargo goes by modification times, and the cache may come from a newer checkout: hence the touch.
RUN --mount=type=cache,id=shardwright-cargo,target=/cargo,sharing=locked \
    find . -type f -exec touch {} + && \
    CARGO_HOME=/cargo/home cargo build --release --locked --target-dir /cargo/target --package shardwright-operator && \
    cp /cargo/target/release/shardwright-operator /shardwright-operator

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="Shardwright operator"
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY LICENSE /usr/share/doc/shardwright/
COPY --from=build /shardwright-operator /usr/local/bin/
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/shardwright-operator"]

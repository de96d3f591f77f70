# From the top of the repository: docker build -f deploy/docker/Dockerfile -t berth .
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM $BUILD_IMAGE AS build
# A binary within the context, to use in place of compiling one.
ARG BINARY
WORKDIR /source
COPY . .
RUN if [ -n "$BINARY" ]; then install -D "$BINARY" /out/bin/berth; else cargo install --locked --path node --root /out; fi

FROM $BASE_IMAGE
COPY --from=build /out/bin/berth /source/deploy/docker/berth-container /usr/local/bin/
ENV BERTH_CONFIG=/var/lib/berth/berth.toml
WORKDIR /tmp
ENTRYPOINT ["berth-container"]

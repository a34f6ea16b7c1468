# From the repository's root: docker build -f deploy/Dockerfile -t slotmux .

FROM rust:1.95-slim-bookworm AS build
WORKDIR /src
COPY . .
ENV CARGO_PROFILE_RELEASE_STRIP=symbols
RUN cargo install --locked --path . --root /out

# The C library and root certificates, without a shell or a package manager.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /out/bin/slotmux /usr/local/bin/slotmux
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
# Loopback cannot be reached through a published port. Protected mode still applies.
ENV SLOTMUX_LISTEN=0.0.0.0:6379 SLOTMUX_ADMIN=0.0.0.0:9379
EXPOSE 6379 9379
ENTRYPOINT ["/usr/local/bin/slotmux"]

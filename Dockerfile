# Any image with Rust 1.100, a C compiler, glibc 2.34 or later, and ca-certificates.
ARG BUILD_IMAGE=docker.io/library/rust:1.100-bookworm

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin smtp-pacer
# The image holds the binary, the libraries that it links, the CAs, one user and the spool.
RUN install -D target/release/smtp-pacer /image/usr/bin/smtp-pacer \
    && ldd target/release/smtp-pacer | grep -o '/[^ ]*' | xargs cp --dereference --parents -t /image \
    && cp --parents /etc/ssl/certs/ca-certificates.crt /image \
    && install -D -m 644 -t /image/usr/share/doc/smtp-pacer LICENSE-MIT LICENSE-APACHE \
    && ln -s smtp-pacer /image/usr/bin/sendmail \
    && ln -s smtp-pacer /image/usr/bin/mailq \
    && echo 'smtp-pacer:x:65532:65532::/var/lib/smtp-pacer:/nonexistent' >/image/etc/passwd \
    && echo 'smtp-pacer:x:65532:' >/image/etc/group \
    && install -d -m 711 /state/smtp-pacer

FROM scratch
COPY --from=build /image/ /
# A new named volume takes its owner from this directory.
COPY --from=build --chown=65532:65532 /state/ /var/lib/
USER 65532:65532
VOLUME /var/lib/smtp-pacer
# With a read-only root, the volume is the only writable directory for `demo`.
ENV PATH=/usr/bin TMPDIR=/var/lib/smtp-pacer SMTP_PACER_LISTEN_ADDRESS=0.0.0.0:2525
EXPOSE 2525
# After a crash, starting includes reading the whole journal.
HEALTHCHECK --interval=10s --timeout=15s --start-period=15m CMD ["/usr/bin/smtp-pacer", "health"]
ENTRYPOINT ["/usr/bin/smtp-pacer"]
CMD ["serve"]

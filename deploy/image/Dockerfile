# The image of a sandbox's Pod, and of a replica of `marcot serve`. `make image` builds it around the program.
# BASE needs apt, and a C library at least as new as the one that the program was built with.
ARG BASE=debian:12-slim
FROM ${BASE}

# `vm` is for x86-64 only. As setuid programs, newuidmap and newgidmap would need more capabilities than these.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends busybox-static ca-certificates e2fsprogs libcap-ng0 libcap2-bin \
      tini uidmap $([ "$(uname -m)" != x86_64 ] || echo qemu-system-x86) \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && chmod u-s /usr/bin/newuidmap /usr/bin/newgidmap \
 && setcap cap_setuid=ep /usr/bin/newuidmap cap_setgid=ep /usr/bin/newgidmap \
 && useradd --uid 1000 --user-group --home-dir /var/lib/marcot marcot \
 && echo marcot:100000:65536 | tee /etc/subuid >/etc/subgid \
 && mkdir -p /var/lib/marcot /unmasked/proc /unmasked/sys && chown marcot /var/lib/marcot && chmod 700 /unmasked

COPY marcot start /usr/local/bin/
RUN [ "$(uname -m)" != x86_64 ] || { \
      apt-get update && MARCOT_HOME=/usr/share/marcot marcot kernel install && chmod -R a+rX /usr/share/marcot \
      && rm -rf /var/lib/apt/lists/*; }

ENV MARCOT_HOME=/var/lib/marcot/home
USER 1000:1000
ENTRYPOINT ["start"]

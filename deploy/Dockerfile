# From the repository's root:
#   docker build -f deploy/Dockerfile -t zerod .
#   docker build -f deploy/Dockerfile -t zerod-trainer --target trainer .
# Both images must be of one release of Debian or Ubuntu. There is CUDA if the first has nvcc.
ARG BUILD_IMAGE=debian:12-slim
ARG RUN_IMAGE=debian:12-slim

FROM ${BUILD_IMAGE} AS source
WORKDIR /src
COPY scripts/install-system-packages scripts/
RUN scripts/install-system-packages dpkg-dev file
COPY . .

FROM source AS programs
RUN cmake -S . -B build -G Ninja
RUN cmake --build build --target zerod zeroctl
RUN cpack --config build/CPackConfig.cmake -B build/deb
# The image wants the package's programs and libraries, but neither systemd nor a token.
RUN dpkg-deb --extract build/deb/zerod_*.deb out \
 && dpkg-deb --field build/deb/zerod_*.deb Depends | tr , '\n' \
  | grep -Evx ' *(procps|systemd)' | paste -sd, >out/libraries

FROM source AS wheel
RUN python3 -m venv /venv && /venv/bin/pip wheel --no-deps --wheel-dir out .

FROM ${RUN_IMAGE} AS runtime
COPY --from=programs /src/out/libraries /usr/share/zerod/libraries
RUN apt-get update \
 && apt-get satisfy -y --no-install-recommends "$(cat /usr/share/zerod/libraries)" \
 && rm -rf /var/lib/apt/lists/*

# PyTorch, the Python package and the example of kubernetes/trainers.
FROM runtime AS trainer
RUN --mount=from=wheel,source=/src/out,target=/wheels apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir numpy /wheels/*.whl \
 && useradd --uid 7461 --user-group --home-dir /tmp trainer
COPY examples/elastic_trainer.py /opt/zerod/
ENV PATH=/opt/venv/bin:$PATH
USER 7461:7461

FROM runtime AS daemon
RUN useradd --uid 7460 --user-group --home-dir /var/lib/zerod --shell /usr/sbin/nologin zerod \
 && install -d -o zerod -g zerod /var/lib/zerod /run/zerod
COPY --from=programs /src/out/usr/bin/ /usr/bin/
# The user is a number, so that Kubernetes can tell that it is not root.
USER 7460:7460
EXPOSE 7460 7461
ENTRYPOINT ["/usr/bin/zerod"]

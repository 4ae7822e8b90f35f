# From the top of a checkout:
#   docker build -f deploy/Dockerfile -t fleetctl:0.2.0 .                        every command
#   docker build -f deploy/Dockerfile -t fleetctl-agent:0.2.0 --target agent .   the agent alone
ARG BASE=python:3.11-slim

FROM $BASE AS build-agent
COPY . /src
RUN /src/deploy/agent-wheels.sh /wheels tpu-info
RUN python3 -m venv --without-pip /opt/fleetctl
RUN python3 -m pip --python /opt/fleetctl/bin/python install -q --no-index --no-deps /wheels/*.whl

FROM build-agent AS build-all
RUN python3 -m pip --python /opt/fleetctl/bin/python install -q -c /src/constraints.txt /wheels/fleetctl-*.whl

FROM $BASE AS runtime
RUN useradd --uid 9470 --user-group --home-dir /tmp --no-create-home fleetctl
RUN install -d -o fleetctl -g fleetctl -m 750 /var/lib/fleetctl-agent /var/lib/fleetctl-collector
ENV PATH=/opt/fleetctl/bin:$PATH
USER 9470
ENTRYPOINT ["fleetctl"]

FROM runtime AS agent
COPY --from=build-agent /opt/fleetctl /opt/fleetctl
CMD ["agent", "run"]

FROM runtime
COPY --from=build-all /opt/fleetctl /opt/fleetctl
EXPOSE 9470
CMD ["collector", "run"]

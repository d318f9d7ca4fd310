# Build from the repository's root:  docker build -f deploy/Dockerfile -t headrace:0.2.0 .
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements/dev.txt constraints.txt
COPY pyproject.toml README.md LICENSE ./
COPY service service
COPY deploy/image image
RUN python3 -m venv --without-pip /opt/headrace \
 && python3 -m pip --python /opt/headrace/bin/python install --constraint constraints.txt '.[aws]' \
 && rm -r /opt/headrace/lib/python3*/site-packages/numba/tests \
 && find /opt/headrace/lib/python3*/site-packages/numpy -name tests -prune -exec rm -r {} + \
 && install -m 644 image/target.sh /opt/headrace/target.sh \
 && install -m 755 image/headrace.sh /opt/headrace/headrace.sh
RUN . /opt/headrace/target.sh \
 && NUMBA_CACHE_DIR=/opt/headrace/kernels /opt/headrace/bin/python image/compile_kernels.py

FROM ${BASE_IMAGE}
COPY --from=build /opt/headrace /opt/headrace
RUN ln -s /opt/headrace/headrace.sh /usr/local/bin/headrace \
 && useradd --uid 10001 --no-create-home --home-dir /tmp headrace \
 && install -d -o headrace /data
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /tmp
EXPOSE 9464
ENTRYPOINT ["headrace"]
CMD ["--help"]

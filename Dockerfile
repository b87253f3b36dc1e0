FROM python:3.15-slim-trixie AS base
ENV PATH=/opt/rsm/bin:$PATH
# Kernels are compiled for the processor that builds the image. On another kind, each start compiles them again.
# To run on several kinds without that, name one that they all include:
# ENV NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=""

FROM base AS build
WORKDIR /src
RUN python -m venv /opt/rsm
# The dependencies first, so that a change to the code does not fetch them again.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >requirements.txt \
    && pip install --no-cache-dir --only-binary :all: --constraint constraints.txt --requirement requirements.txt
COPY README.md LICENSE ./
COPY service service
RUN pip install --no-cache-dir --no-deps .
RUN python -c "from rsm_stream.engine.classifier import compile_kernels; compile_kernels('rsm'); compile_kernels('rsm-plain'); compile_kernels('clmn')"
# Whatever the checkout's permissions were, the service's user must read it all.
RUN chmod -R a+rX /opt/rsm

FROM base
COPY --from=build /opt/rsm /opt/rsm
# Only a worker without Kafka and Redis writes anything, and only here.
RUN install -d -o 65532 -g 65532 /data
USER 65532:65532
# Without RSM_HTTP_TOKEN, this address answers only /healthz and /readyz.
ENV RSM_HTTP=0.0.0.0:8000 RSM_DATA_DIR=/data
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=120s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["rsm"]
CMD ["serve"]

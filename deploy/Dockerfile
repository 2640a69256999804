# From the top of the checkout:  docker build -f deploy/Dockerfile -t tevol:0.2.0 .
# Dask needs the driver's version of Python: for another, add --build-arg PYTHON=3.15.
ARG PYTHON=3.14
FROM python:${PYTHON}-slim
COPY pyproject.toml README.md /src/
COPY tevol /src/tevol
COPY deploy/gateway-commands /src/gateway-commands
RUN pip install --no-cache-dir '/src[gateway,kubernetes]' /src/gateway-commands && rm -r /src
RUN useradd --create-home --uid 1000 tevol
USER 1000
WORKDIR /home/tevol
ENV OPENBLAS_NUM_THREADS=1
CMD ["tevol", "--help"]

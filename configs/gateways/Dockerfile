# From the repository's root:
#   docker build -f configs/gateways/Dockerfile -t draftwood .
#   docker run --stop-timeout 45 -p 127.0.0.1:8000:8000 -v draftwood-cache:/home/draftwood/.cache \
#     draftwood --quantize int8 --allowed-hosts localhost
# Inside, the server listens on every address, so only that last flag makes it refuse foreign hosts. Add any service
# name to it, or leave it out and pass -e DRAFTWOOD_API_KEY.
# No Docker engine has built this file yet; docs/install.md says which steps have been checked.
FROM python:3.11-bookworm AS build
# For a GPU, pass --build-arg TORCH_INDEX=https://pypi.org/simple, and run with --gpus all.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/draftwood
COPY constraints.txt /source/
RUN /opt/draftwood/bin/pip install --no-cache-dir --index-url $TORCH_INDEX -c /source/constraints.txt torch
COPY . /source
RUN /opt/draftwood/bin/pip install --no-cache-dir -c /source/constraints.txt /source

FROM python:3.11-slim-bookworm
# Triton compiles its launcher with gcc on first use.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/draftwood /opt/draftwood
RUN useradd --create-home draftwood
USER draftwood
WORKDIR /home/draftwood
RUN mkdir .cache
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health/live')"]
ENTRYPOINT ["/opt/draftwood/bin/draftwood", "serve", "--host", "0.0.0.0"]
CMD ["--quantize", "int8"]

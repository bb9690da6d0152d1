# popshift for NVIDIA GPUs. PyPI's torch wheel brings CUDA and NCCL with it, so the host needs only a driver.
#
#   docker build -t popshift .
#   docker run --gpus all --ipc=host -v "$PWD:/data" popshift popshift train data=ratings.csv out=runs/first
FROM python:3.11.11-slim-bookworm

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1

# Without libibverbs and its drivers NCCL silently uses TCP in place of InfiniBand. torch.compile needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers g++ \
    && rm -rf /var/lib/apt/lists/*

# The `gpu` extra's set, in a layer of its own: several GB.
RUN pip install --no-cache-dir torch==2.14.1 fbgemm-gpu==1.9.0 torchrec==1.9.2

WORKDIR /opt/popshift
COPY pyproject.toml README.md ./
COPY configs configs
COPY distrib distrib
COPY launch launch
RUN pip install --no-cache-dir '.[gpu]'

WORKDIR /data
CMD ["popshift", "--help"]

# popshift for NVIDIA GPUs. PyPI's torch wheel brings CUDA 13.0 and NCCL with it, so the host needs only a driver.
#
#   docker build -t popshift .
#   docker run --gpus all --ipc=host -v "$PWD:/data" popshift popshift train data=ratings.csv out=runs/first
FROM python:3.11.11-slim-bookworm

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NUMBA_CACHE_DIR=/tmp/numba \
    PYTHONUNBUFFERED=1

# Neither FBGEMM nor TorchRec pins torch, and a mismatch fails on import. They get a layer of their own: several GB.
RUN pip install --no-cache-dir torch==2.13.0 fbgemm-gpu==1.8.0 torchrec==1.8.0

WORKDIR /opt/popshift
COPY pyproject.toml README.md ./
COPY configs configs
COPY distrib distrib
COPY launch launch
RUN pip install --no-cache-dir .

WORKDIR /data
CMD ["popshift", "--help"]

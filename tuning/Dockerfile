# docker build -f tuning/Dockerfile -t keras-resnet:0.2.0 .
FROM python:3.11-slim
# Some clusters, GKE among them, mount the host's driver here and leave it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PATH=/usr/local/nvidia/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /app
COPY setup.py setup.cfg pyproject.toml README.md LICENSE ./
COPY keras_resnet keras_resnet
RUN pip install --no-cache-dir ".[gpu]"
COPY tuning tuning
ENTRYPOINT ["keras-resnet"]

# docker build -f tuning/Dockerfile -t keras-resnet:0.2.0 .
FROM python:3.11-slim
WORKDIR /app
COPY setup.py setup.cfg pyproject.toml README.md LICENSE ./
COPY keras_resnet keras_resnet
RUN pip install --no-cache-dir ".[gpu]"
COPY tuning tuning
ENTRYPOINT ["keras-resnet"]

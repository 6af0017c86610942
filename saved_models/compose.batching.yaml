# docker compose -f compose.yaml -f compose.batching.yaml up
# Merged serve_pixels requests fail unless their images have one size. Requests with image files may mix any sizes.
services:
  serving:
    command:
      - --model_config_file=/models/models.config
      - --model_config_file_poll_wait_seconds=10
      - --rest_api_timeout_in_ms=3600000
      - --enable_batching=true
      - --batching_parameters_file=/models/batching.config

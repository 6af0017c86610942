services:
  serving:
    image: tensorflow/serving:2.20.0
    # The server has no authentication, so only this machine may reach it.
    ports:
      - "127.0.0.1:8500:8500"
      - "127.0.0.1:8501:8501"
    volumes:
      - .:/models:ro
    command:
      - --model_config_file=/models/models.config
      - --model_config_file_poll_wait_seconds=10
      # An hour in place of the server's 30 seconds, so that the client's timeout decides.
      - --rest_api_timeout_in_ms=3600000
    restart: unless-stopped

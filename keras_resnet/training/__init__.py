"""The one training path. Trials and studies are ordinary runs with other settings."""

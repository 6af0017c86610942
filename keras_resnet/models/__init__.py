"""The networks, built from an `Architecture`."""

"""Weights from a hub, a safetensors file or an earlier run."""

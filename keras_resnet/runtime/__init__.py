"""Devices, precision and processes: the only part that knows the hardware."""

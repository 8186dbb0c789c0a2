"""Keeping a host running: doctor, backup, logs and telemetry."""

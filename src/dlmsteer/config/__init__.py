"""The settings, each declared once, and the presets. Nothing here imports torch, so `--help` stays fast."""

from dlmsteer.config.resolving import SETTINGS, Config, check_settings, resolve

__all__ = ["SETTINGS", "Config", "check_settings", "resolve"]

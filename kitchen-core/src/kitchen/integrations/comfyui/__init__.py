"""Kitchen as a backend of comfy-kitchen, the operator library that ComfyUI uses."""

from kitchen.integrations.comfyui.registration import install, uninstall
from kitchen.integrations.comfyui.report import Report

__all__ = ["Report", "install", "uninstall"]

"""Runs plans on a GPU. `device` says what a driver must do, and `vulkan` and `cuda` do it."""

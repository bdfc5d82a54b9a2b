"""Fitting a step into the device's memory."""

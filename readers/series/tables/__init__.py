"""Recordings in tables and sensor logs."""

"""Recordings in tables, sensor logs and the text formats of the archives."""

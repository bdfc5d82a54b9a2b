"""Launching, DDP, FSDP2, DeepSpeed and collectives."""

"""Speculative decoding on the CPU, against plain decoding."""

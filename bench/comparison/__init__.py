"""Shardwright on the CPU, measured beside llama.cpp."""

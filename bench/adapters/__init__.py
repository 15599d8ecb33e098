"""What LoRA adapters cost in speed."""

"""The state directory: checkpoints in safetensors, history and progress in SQLite."""

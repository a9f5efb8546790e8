"""Language-model checkpoints in Hugging Face's layout, as a pair of graphs that share a KV cache."""

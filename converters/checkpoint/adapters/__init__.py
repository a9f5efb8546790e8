"""LoRA adapters as peft saves them, read without peft."""

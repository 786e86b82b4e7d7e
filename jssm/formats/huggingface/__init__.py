"""The Hugging Face hub, and checkpoints as transformers and PEFT save them."""

"""Between the tokenizer files of a Hugging Face checkpoint and the keys of a GGUF vocabulary."""

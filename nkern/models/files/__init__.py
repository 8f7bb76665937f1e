"""Where models are kept: checkpoints, folders, GGUF files and Hugging Face."""

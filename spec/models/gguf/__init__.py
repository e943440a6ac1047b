"""Models in llama.cpp's GGUF files. They are read back into transformers' config, names and layouts."""

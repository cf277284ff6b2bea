"""Configuration, loading, the decoder, the sampler and CUDA graphs."""

"""Decoder-only transformers on GPU clusters, as Megatron-LM or PyTorch's FSDP trains them."""

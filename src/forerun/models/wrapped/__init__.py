"""The encoders that forerun has no implementation of, run as transformers' own modules."""

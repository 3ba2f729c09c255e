"""Between a model's named tensors and the flat vectors that rules work on."""

"""Frame sampling, augmentation and tokenizing, on the host."""

"""Published weights in this package's modules, and the encoders made of them."""

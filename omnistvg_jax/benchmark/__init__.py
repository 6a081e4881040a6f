"""Speed and memory measurements. Only `pipeline` needs TFDS, Grain and PyAV."""

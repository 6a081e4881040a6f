"""The `bench`, `plan` and `doctor` commands. Only `pipeline` needs TFDS, Grain and PyAV."""

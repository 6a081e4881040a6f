"""OmniTube as a `Model`."""

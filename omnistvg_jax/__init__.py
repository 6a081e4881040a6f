"""Video grounding in JAX and Flax.

The public interface is the `omnistvg` command, the config fields and the files that the docs
describe. Every submodule is private and may change.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]

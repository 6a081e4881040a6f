"""Array operations that have no parameters: box geometry, matching, linking and augmentation."""

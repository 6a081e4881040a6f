"""What every other layer needs: errors, limits, files, typed configs, arrays and devices."""

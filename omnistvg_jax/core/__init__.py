"""What every other layer needs: errors, limits, files, typed settings, arrays and devices."""

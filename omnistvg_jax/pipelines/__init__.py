"""From users' folders to checked, prepared splits."""

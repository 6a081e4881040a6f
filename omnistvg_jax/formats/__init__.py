"""The types of annotations and predictions, and every file format that is read or written."""

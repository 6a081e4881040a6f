"""The engine that needs no training: it detects objects, links them, and chooses among them."""

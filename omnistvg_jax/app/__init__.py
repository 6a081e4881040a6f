"""A page that grounds sentences in uploaded videos, and searches a folder."""

"""The one result, and every file that is read or stored."""

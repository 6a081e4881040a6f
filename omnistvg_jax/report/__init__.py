"""What people look at: pages, sheets, plots and the app."""

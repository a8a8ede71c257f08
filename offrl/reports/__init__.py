"""One HTML file about datasets and runs."""

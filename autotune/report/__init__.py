"""Cache entries as text and as an HTML page."""

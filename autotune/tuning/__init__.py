"""The cold path: from a call with no known config to its winner."""

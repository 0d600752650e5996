"""How often tuning rejects a seeded bug, and how often it rejects a correct config."""

"""A model's files: finding, loading and exporting models and adapters."""

"""Acting with a model: step after step on an engine, and as users call it."""

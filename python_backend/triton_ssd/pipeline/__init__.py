"""The orchestrator's three parts: scheduler, speculator and verifier."""

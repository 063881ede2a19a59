"""Measuring decode speed."""

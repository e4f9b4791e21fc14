"""Rewrites that leave less to compute, and one spelling for each computation."""

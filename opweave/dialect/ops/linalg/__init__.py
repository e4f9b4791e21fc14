"""Matrix products and linear transforms."""

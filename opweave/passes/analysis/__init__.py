"""What several passes ask about a block. Nothing here is a pass."""

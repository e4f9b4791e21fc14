"""The one pipeline from a traced function to a program, with its caches, saving and export."""

"""The mode that finds accesses outside tensors, and reads of memory that nothing wrote."""

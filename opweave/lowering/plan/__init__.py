"""From launches to the host plan, in which every value has its memory."""

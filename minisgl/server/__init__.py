"""The frontend process: it speaks HTTP, and supervises the other processes."""

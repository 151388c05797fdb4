"""Small helpers that any package may use. They import nothing of pbbackend's but its errors."""

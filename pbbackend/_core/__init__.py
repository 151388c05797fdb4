"""All the C, as the one extension `native`. ipc/ has segments, rings, locks and conditions; log/ builds on it."""

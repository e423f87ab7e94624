"""Time to the held-out score of tuned peers, on mini-batches."""

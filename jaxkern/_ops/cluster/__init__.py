"""Nearest centroids and k-means."""

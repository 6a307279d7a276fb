"""A persistent image index, and the similarity measures that rank its images."""

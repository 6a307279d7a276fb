"""The fitted pipeline: prediction, fitting and serialisation."""

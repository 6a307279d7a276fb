"""`python ours.py RECIPE SPLIT.csv` fits a recipe and prints the test images' labels."""

import csv
import sys

from holistic_jax import ContextModel, load_dataset

if __name__ == "__main__":
    recipe, split = sys.argv[1:]
    model = ContextModel(recipe).fit(*load_dataset(split, "train"))
    test, _ = load_dataset(split, "test")
    predicted = zip(test, model.predict(test), strict=True)
    csv.writer(sys.stdout).writerows([("path", "label"), *predicted])
